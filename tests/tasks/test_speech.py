"""A speech model writes what transformers does, from files as people save them."""

import io
import itertools
import json
import re
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from edgemake import api
from edgemake.checkpoint.load import read_model
from edgemake.recipe.compose import compose
from edgemake.tasks import get_task
from edgemake.tasks.common import audio
from edgemake.tasks.common.artifact import Artifact
from edgemake.tasks.common.model import Attempt, Attempts
from edgemake.tasks.common.whole_text import text_example
from edgemake.tasks.common.writing import longs
from link_faults import assert_rejected, halve_a_scale, scaled, shift_positions, swap_layers
from media_models import POSITIONS, RATE, save_whisper, tones, write_clips, write_wav
from system import system_program

slow, real = pytest.mark.slow, [pytest.mark.slow, pytest.mark.real_model]


@pytest.fixture(scope="module")
def exact(whisper, build):
    return build(whisper[0], "quant=none")


@pytest.fixture(scope="module")
def built(whisper, build):
    return build(whisper[0])


def features_of(extractor, samples):
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def assert_writes_as(built, whisper, tmp_path, **options):
    folder, model, extractor = whisper
    texts = set()
    for seed, seconds in enumerate((0.3, 1)):
        samples = write_wav(tmp_path / "clip.wav", tones(seconds, seed))
        ids = model.generate(
            features_of(extractor, samples), max_new_tokens=POSITIONS - 4, **options
        )
        wanted = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(ids[0].tolist()).strip()
        # The file also writes the token that follows its last position.
        assert len(wanted) > 8 and api.run(built.out, audio=tmp_path / "clip.wav").text.startswith(
            wanted[:-1]
        )
        texts.add(wanted)
    assert len(texts) == 2


def test_a_float_file_writes_transformers_transcript(exact, whisper, tmp_path):
    assert_writes_as(exact, whisper, tmp_path)


@slow
@pytest.mark.parametrize("word", ["backend=portable", "export.external_weights=true"])
def test_so_does_another_form_with_a_stated_language(whisper, build, tmp_path, word):
    built = build(whisper[0], "quant=none", word, "params.language=fr", "params.task=translate")
    assert_writes_as(built, whisper, tmp_path, language="fr", task="translate")
    assert api.run(built.out, audio=tmp_path / "clip.wav").segments[0].language == "fr"


@torch.no_grad()
def test_each_method_matches_transformers_and_the_clip_is_read_once(exact, whisper):
    _, model, extractor = whisper
    call = Artifact(exact.model, exact.manifest).load(get_task("speech")).call
    for seed, length in enumerate((RATE, 1, 5003)):
        samples = tones(2, seed)[-length:].astype(np.float32)
        features = call("preprocessor", samples)
        np.testing.assert_allclose(features, features_of(extractor, samples), atol=2e-3)
        ids = torch.randint(0, 300, (1, POSITIONS))
        wanted = model(torch.from_numpy(features), decoder_input_ids=ids)
        encoded = call("encoder", features)
        np.testing.assert_allclose(encoded, wanted.encoder_last_hidden_state, atol=1e-4)
        for at, token in enumerate(ids[0].tolist()):
            got = call("text_decoder", longs([token]), encoded * (at == 0), longs(at))[0]
            free = got > -1e4
            assert free.sum() == [2, 1, 1][at] if at < 3 else free.any()
            np.testing.assert_allclose(got[free], wanted.logits[0, at][free], atol=1e-4)


def changed(whisper, tmp_path, name, change):
    path = shutil.copytree(whisper[0], tmp_path / "model") / name
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    return path.parent


@pytest.mark.parametrize(
    ("stated", "words", "recipe", "code"),
    [
        ("German", [], "", "de"),
        ("en", ["params.language=no"], "", "no"),
        ("en", [], "params: {language: no}", "no"),
        ("en", ["params.language=norwegian"], "", "no"),
    ],
)
def test_a_language_is_taken_by_its_name_or_code(whisper, tmp_path, stated, words, recipe, code):
    ids = {"en": 10, "de": 11, "no": 12}
    change = {"language": stated, "lang_to_id": {f"<|{name}|>": at for name, at in ids.items()}}
    folder = changed(whisper, tmp_path, "generation_config.json", lambda config: config | change)
    (tmp_path / "asr.yaml").write_text(f"source: {{uri: model}}\n{recipe}\n")
    params = compose(str(tmp_path / "asr.yaml"), words).recipe.params
    files = {path.name: path for path in folder.iterdir()}
    assert read_model(files, params).spec.opening[0] == (ids[code],)


def test_an_added_word_stays_in_the_transcript(exact, whisper, build, tmp_path):
    samples = write_wav(tmp_path / "clip.wav", tones(1))
    ids = whisper[1].generate(features_of(whisper[2], samples), max_new_tokens=8)[0].tolist()

    def add_word(tokenizer):
        added, vocabulary = tokenizer["added_tokens"], tokenizer["model"]["vocab"].items()
        at, word = next(
            (at, text) for text, at in vocabulary if at in ids and text.isalpha() and text.isascii()
        )
        return tokenizer | {
            "added_tokens": [*added, added[0] | {"id": at, "content": word, "special": False}]
        }

    built = build(changed(whisper, tmp_path, "tokenizer.json", add_word), "quant=none")
    got, wanted = (api.run(each.out, audio=tmp_path / "clip.wav").text for each in (built, exact))
    assert got == wanted


@torch.no_grad()
def test_the_file_ends_the_text_where_no_speech_is_likely(whisper, build, tmp_path):
    (_, model, extractor), config, chances = whisper, whisper[1].generation_config, {}
    for name, samples in {"tones.wav": tones(1), "zeros.wav": np.zeros(RATE)}.items():
        features = features_of(extractor, write_wav(tmp_path / name, samples))
        logits = model(features, decoder_input_ids=torch.tensor([[config.decoder_start_token_id]]))
        chances[name] = float(logits.logits[0, 0].softmax(0)[config.no_timestamps_token_id - 1])
    (spoken, low), (silent, high) = sorted(chances.items(), key=lambda each: each[1])
    assert high - low > 1e-4
    change = {"no_speech_threshold": (low + high) / 2}
    folder = changed(whisper, tmp_path, "generation_config.json", lambda config: config | change)
    built = build(folder, "quant=none")
    assert api.run(built.out, audio=tmp_path / spoken).text
    assert api.run(built.out, audio=tmp_path / silent).text == ""
    call = Artifact(built.model, built.manifest).load(get_task("speech")).call
    samples = audio.read_audio(tmp_path / silent, RATE)
    encoded, start = call("encoder", call("preprocessor", samples)), config.decoder_start_token_id
    assert call("text_decoder", longs([start]), encoded, longs(0)).argmax() == config.eos_token_id


def test_the_file_hears_steady_noise_as_silence_and_speech_under_it_as_it_is(build, tmp_path):
    _, extractor = save_whisper(tmp_path, seconds=4)
    built = build(tmp_path, "quant=none")
    call = Artifact(built.model, built.manifest).load(get_task("speech")).call
    speech = audio.read_audio(get_task("speech").BUNDLED.with_name("1.ogg"), RATE)[: 4 * RATE]
    hiss = np.random.default_rng(0).normal(0, speech.std(), 4 * RATE).astype(np.float32)
    for steady in hiss, hiss[:25_001] / 100:
        wanted = features_of(extractor, 0 * steady)
        np.testing.assert_allclose(call("preprocessor", steady), wanted, atol=1e-5)
    for kept in hiss + speech, hiss[:RATE], hiss + np.pad(speech[: RATE // 2], (56_000, 0)):
        np.testing.assert_allclose(
            call("preprocessor", kept), features_of(extractor, kept), atol=2e-3
        )


def test_an_inverted_channel_does_not_cancel_the_other(tmp_path):
    write_wav(tmp_path / "a.wav", np.stack([tones(2.5), -0.8 * tones(2.5)], 1))
    np.testing.assert_allclose(
        audio.read_audio(tmp_path / "a.wav", RATE), 0.9 * tones(2.5), atol=1e-4
    )


def mp3_of(samples, rate=RATE, layout="mono"):
    with av.open(data := io.BytesIO(), "w", "mp3") as container:
        container.metadata["title"] = "A part"
        stream = container.add_stream("mp3", rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
        frame.rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


@pytest.mark.parametrize("second", [(RATE, "mono"), (44100, "stereo")])
def test_joined_mp3s_are_read_whole(tmp_path, second):
    (path := tmp_path / "a.mp3").write_bytes(
        mp3_of(tones(2)) + mp3_of(tones(2, 1, second[0]), *second)
    )
    samples = audio.read_audio(path, RATE)
    assert 3.9 < len(samples) / RATE < 4.3
    wanted = tones(2, 1)[8000:24000]
    match = np.correlate(samples[2 * RATE :], wanted).max() / np.square(wanted).sum()
    assert match > 0.6  # the encoder spreads one channel over two at 0.71


def test_a_bad_frame_is_skipped_with_a_warning(exact, tmp_path, edgemake):
    data = bytearray(mp3_of(tones(1)))
    with av.open(io.BytesIO(data)) as container:
        at = [packet.pos for packet in container.demux()][10]
    data[at + 4 : at + 13] = b"\xff" * 9
    (tmp_path / "a.mp3").write_bytes(data)
    done = edgemake("run", exact.out, "--audio", tmp_path / "a.mp3")
    assert done.stdout.strip() and re.search(r"warning: 1 of the \d+ frames", done.stderr)


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg"])
def test_stereo_at_another_rate_is_the_same_sound(tmp_path, kind):
    left, right = tones(1, 0, 44100), tones(1, 1, 44100)
    write_wav(source := tmp_path / "a.wav", np.stack([left, right], 1), 44100)
    subprocess.run([system_program("sox"), source, path := tmp_path / f"b.{kind}"], check=True)
    got, wanted = audio.read_audio(path, RATE), (tones(1, 0) + tones(1, 1)) / 2
    assert abs(len(got) - RATE) < 200
    assert np.abs(got[:15800] - wanted[:15800]).max() < (0.1 if kind == "ogg" else 0.002)


def test_a_long_clip_is_cut_at_its_pauses(exact, tmp_path, edgemake):
    samples = tones(2.4)
    samples[13_900:16_000] = 0
    write_wav(tmp_path / "long.wav", samples)
    said = json.loads(edgemake("run", exact.out, "--audio", tmp_path / "long.wav", "--json").stdout)
    first, second, third = said["segments"]
    assert first["start"] == 0 and 13_900 < first["end"] * RATE < 16_000 and third["end"] == 2.4
    assert (first["end"], second["end"]) == (second["start"], third["start"])
    assert said["text"] == " ".join(each["text"] for each in said["segments"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "cannot read"),
        (b"", "cannot be decoded as sound"),
        (b"<html>Not found</html>", "cannot be decoded as sound"),
        (b"ffconcat version 1.0\nfile other.wav\n", "cannot be decoded as sound"),
        (np.zeros(0), "no samples"),
        (np.zeros(3601 * 100), "longer than 60 minutes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_sound_is_refused(exact, tmp_path, monkeypatch, content, said):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "other.wav", tones(0.1))
    if isinstance(content, bytes):
        (tmp_path / "clip.wav").write_bytes(content)
    elif content is not None:
        write_wav(tmp_path / "clip.wav", content, 100)
    with pytest.raises(api.InputError, match=said):
        api.run(exact.out, audio="clip.wav")


def test_options_of_other_tasks_are_refused(exact):
    for call, said in [
        (lambda: api.run(exact.out), "give --audio"),
        (lambda: api.run(exact.out, "a", audio="a.wav"), "--prompt does not apply"),
        (lambda: api.run(exact.out, images=["a.png"]), "--image does not apply"),
        (lambda: api.evaluate(exact.out, text="a.txt"), "--text does not apply"),
        (lambda: api.evaluate(exact.model, examples="a", match="json"), "--match does not apply"),
    ]:
        with pytest.raises(api.InputError, match=said):
            call()


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("backend=coreml", "needs the operations fixed_rows"),
        ("quant.method=gptq", "takes a model of one method"),
        ("export.dtype=fp16", "export.dtype does not apply"),
        ("export.context_length=25", "the model has 24 positions"),
        ("gates.max_kl=1", "kl is not measured on a speech model"),
        ("gates.max_wer=0.1", "wer is measured on your examples"),
        ("gates.max_wer=10", "write 10% as 0.1"),
        ("gates.max_wer_to_float=5", "write 5% as 0.05"),
        ("params.language=german", "set params.language to one of en, fr"),
        ("params.no_speech_threshold=60", "it is a probability"),
        ("params.rope_theta=5", "no such parameter"),
    ],
)
def test_check_refuses_what_does_not_apply(whisper, word, said):
    with pytest.raises(api.InputError) as caught:
        api.check(None, [f"source.uri={whisper[0]}", word])
    assert any(said in f"{p.message} {p.detail} {p.fix}" for p in caught.value.problems)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("config.json", {"activation_function": "relu"}, "can only be built with"),
        ("config.json", {"decoder_layers": 4}, "can only be built with 3"),
        ("config.json", {"encoder_attention_heads": 5}, "the width is 64"),
        ("generation_config.json", {"suppress_tokens": [999]}, "names token 999"),
        ("generation_config.json", {"lang_to_id": ["en"]}, "must be token ids by name"),
        ("preprocessor_config.json", {"hop_length": 128}, "do not give the 100 overlapping"),
        ("tokenizer.json", None, "needs a tokenizer.json"),
    ],
)
def test_a_checkpoint_that_would_be_computed_wrongly_is_refused(
    whisper, tmp_path, name, change, said
):
    path = shutil.copytree(whisper[0], tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change)) if change else path.unlink()
    with pytest.raises(api.InputError, match=said):
        api.check(None, [f"source.uri={path.parent}"])


def test_check_reads_the_examples_without_torch(whisper, tmp_path):
    words = [f"source.uri={whisper[0]}", f"eval.examples={write_clips(tmp_path)}"]
    script = (
        f"import sys; from edgemake import api; recipe = api.check(None, {words}).recipe\n"
        "print(recipe['quant']['scheme'], {'torch', 'executorch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "8da8w set()\n"
    (tmp_path / "1.wav").unlink()
    with pytest.raises(api.InputError, match=r"cannot read .*1\.wav") as caught:
        api.check(None, words)
    assert caught.value.problems[0].where.endswith("clips.jsonl:2")


def test_word_error_rates_on_texts_whose_errors_are_known():
    examples = [text_example(1, "", "It's a red fox, today."), text_example(2, "", "東京 ok")]
    got = [Attempt(text="its a RED box"), Attempt(text="東都 ok now")]
    exact = [Attempt(text="it's a red box"), Attempt(text="東京 OK!")]
    found = get_task("speech").measure(None, Attempts(examples, got, exact, True))
    wanted = {"wer": 4 / 8, "float_wer": 2 / 8, "wer_to_float": 2 / 7}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_eval_and_the_gates_agree(whisper, build, tmp_path):
    words = [f"eval.examples={(clips := write_clips(tmp_path))}"]
    built = build(whisper[0], *words)
    done = api.evaluate(built.out, examples=clips, reference=whisper[0])
    assert {"size_mb": done.size_mb, **done.quality} == built.metrics
    assert done.answers[1].answer == api.run(built.out, audio=tmp_path / "1.wav").text
    assert done.quality["wer"] > 0.5 and done.speed.decode_tokens_per_s > 0
    with pytest.raises(api.VerificationError, match="the float model misses the limit too"):
        build(whisper[0], *words, "gates.max_wer=0.5")


def test_inspect_lists_the_runners_methods(built):
    found = api.inspect(built.out, runtime="android")
    assert found.verdict.failures == ()
    assert {each.name: [v.shape for v in each.inputs] for each in found.program.methods} == {
        "encoder": [(1, 20, 100)],
        "text_decoder": [(1, 1), (1, 50, 64), (1,)],
    }


FAULTS = [swap_layers, halve_a_scale, shift_positions, scaled("rules", 0)]
FAULTS += [scaled("encoder.layers.1.down:scale", 0.5), scaled("layers.2.cross_v:scale", 0.5)]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("model", ["tiny", pytest.param("whisper-tiny", marks=real)])
def test_a_wrongly_linked_file_fails(whisper, tmp_path, monkeypatch, model, fault):
    composed = compose(None, [f"source.uri={whisper[0]}"]) if model == "tiny" else compose(model)
    assert_rejected(composed, fault, tmp_path, monkeypatch)


@slow
@pytest.mark.parametrize("word", ["export.min_runtime=1.4", "verify.arm=true"])
def test_the_file_runs_on_an_older_runtime_and_on_arm(whisper, build, word):
    checks = build(whisper[0], word).manifest["verified"]["checks"]
    assert any(("ARM64" if "arm" in word else "ExecuTorch 1.4.0") in each for each in checks)


SPOKEN = (
    "Good morning, and thank you for coming to the meeting. Today we will talk about the new "
    "project, and about what each of us has to do before the end of the year.",
    "My sister lives in a small house near the sea. She likes to read books in the garden, and in "
    "the evening she often goes for a long walk with her dog.",
    "The next train to the city leaves in a few minutes. Please have your ticket ready, and do not "
    "forget to take all of your things with you when you get off.",
    "First put some water in a large pot and wait until it is very hot. Then add the rice, cover "
    "it, and let it cook slowly for about a quarter of an hour.",
    "Many people believe that learning another language is difficult, but children all over the "
    "world do it every day, simply by listening and trying again.",
)


@slow
@pytest.mark.real_model
def test_the_real_model_matches_transformers_and_bears_its_default(tmp_path):
    import transformers

    source = compose("whisper-tiny").recipe.source
    name, at = source.uri.removeprefix("hf://"), {"revision": source.revision}
    processor = transformers.AutoProcessor.from_pretrained(name, **at)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, **at)
    whole, rows = api.build("whisper-tiny", ["quant=none"], out=tmp_path / "whole"), []
    speak = [system_program("espeak-ng"), "-v", "en-us", "-s", "140", "-w"]
    for number, text in enumerate(SPOKEN):
        subprocess.run([*speak, clip := tmp_path / f"{number}.wav", text], check=True)
        ids = model.generate(features_of(processor, audio.read_audio(clip, RATE)))[0]
        wanted = processor.decode(ids, skip_special_tokens=True).strip()
        assert api.run(whole.out, audio=clip).text == wanted
        rows.append({"audio": clip.name, "text": text})
    joined = [tmp_path / row["audio"] for row in rows] + ["-r", "44100", "-c", "2"]
    subprocess.run([system_program("sox"), *joined, tmp_path / "all.flac"], check=True)
    rows.append({"audio": "all.flac", "text": " ".join(SPOKEN)})
    (tmp_path / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [f"eval.examples={tmp_path / 'clips.jsonl'}", "gates.max_wer_to_float=0.05"]
    small = api.build("whisper-tiny", words, out=tmp_path / "small")
    print(whole.metrics, small.metrics)
    assert small.metrics["wer"] < 0.15


@slow
@pytest.mark.real_model
def test_the_real_model_writes_nothing_for_silence_or_hiss_and_drops_no_word(tmp_path):
    built, path = api.build("whisper-tiny", out=tmp_path / "out"), tmp_path / "clip.wav"
    speech = audio.read_audio(get_task("speech").BUNDLED.with_name("1.ogg"), RATE)

    def words_of(samples):
        write_wav(path, samples)
        return api.run(built.out, audio=path).text

    wanted = words_of(speech)
    assert wanted.startswith("The old bridge")
    assert words_of(np.pad(speech, (0, 70 * RATE))) == wanted
    assert words_of(np.stack([speech, -speech], 1)) == wanted
    for seconds, loudness in itertools.product((1, 2, 3, 10, 20, 40), (1e-3, 3e-2)):
        assert words_of(np.random.default_rng(0).normal(0, loudness, seconds * RATE)) == ""
    for word in ("yes", "no", "stop", "go", "left", "right", "up", "down", "on", "off"):
        subprocess.run([system_program("espeak-ng"), "-v", "en-us", "-w", path, word], check=True)
        assert api.run(built.out, audio=path).text, word
