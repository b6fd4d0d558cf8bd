"""The commands of the README and of every guide work, and print what the page shows."""

import pytest

import manual
import manual_inputs
from projects import isolated_tools, run  # noqa: F401

# Each of these pages is run in that size by a test that also checks what it leaves behind.
RUN_ELSEWHERE = {
    ("releases", "tiny"): "tests/commands/release/test_walkthrough.py",
    ("fine-tune", "real"): "tests/commands/release/test_fine_tuning.py",
}
MARKS = {"tiny": (), "real": (pytest.mark.slow, pytest.mark.real_model)}
CASES = [
    pytest.param(page, size, id=f"{page.stem}-{size}", marks=marks)
    for size, marks in MARKS.items()
    for page in manual.GUIDES
    if (page.stem, size) not in RUN_ELSEWHERE and any(b.runs for b in manual.blocks(page))
]


@pytest.fixture(scope="module")
def tiny_hub(tmp_path_factory):
    manual_inputs.save_tiny_hub(cache := tmp_path_factory.mktemp("hub"))
    return cache


@pytest.mark.parametrize(("page", "size"), CASES)
def test_a_guides_commands_work(page, size, tmp_path, monkeypatch, request, record_property):
    chosen = [block for block in manual.blocks(page) if block.runs]
    if size == "tiny":
        monkeypatch.setenv("HF_HUB_CACHE", str(request.getfixturevalue("tiny_hub")))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        quick = (block for block in chosen if not block.mark.startswith("slow: "))
        chosen = [*map(manual_inputs.for_tiny_models, quick)]
    elif page.stem == "releases":
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "model.safetensors"]
        run(tmp_path, "git", "init", "--quiet", "--bare", "origin.git")
        monkeypatch.setenv("ORIGIN", (tmp_path / "origin.git").as_uri())
        monkeypatch.setenv("STORAGE", str(tmp_path / "storage"))
        checkpoint = snapshot_download(manual_inputs.CHAT, allow_patterns=wanted)
        monkeypatch.setenv("CHECKPOINT", checkpoint)
    manual_inputs.save_readers_files(tmp_path, 3 if size == "tiny" else None)
    printed = manual.follow(chosen, tmp_path)
    record_property("printed", printed)
    assert any(printed.values()), "no block of this guide ran and printed something"
    if size == "real":
        assert manual.outdated(page, printed) == []


@pytest.mark.parametrize(
    ("shown", "is_printed"),
    [
        ("model.pte:  137.0 MB, KL 0.0116 on 109 tokens", True),
        ("model.pte: 137.0 MB, KL 0.0125 …\n…", True),
        ("model.pte: 137.0 MB, KL 0.0196 …", False),
        ("model.pte: 136.9 MB, …", False),
        ("… on 110 tokens", False),
        ("model.pte: 137.0 MB", False),
    ],
)
def test_shown_output_may_differ_only_a_little_in_measured_figures(shown, is_printed):
    printed = "done\nmodel.pte: 137.0 MB, KL 0.0116 on 109 tokens\n"
    assert (manual.not_printed(shown, printed) == []) == is_printed


@pytest.mark.parametrize(
    ("page", "block"),
    [
        pytest.param(page, block, id=f"{page.stem}:{block.line}")
        for page in manual.GUIDES
        for block in manual.blocks(page)
        if not block.runs
    ],
)
def test_a_block_that_cannot_run_here(page, block):
    """`pytest -rs` lists them. test_pages.py still checks their options and keys."""
    pytest.skip(f"{page.relative_to(manual.ROOT)}:{block.line} is {block.mark}")
