"""What is particular to a family is in its file."""

import ast
import re
from pathlib import Path

import edgemake
from edgemake.families import ENCODERS, FAMILIES, MEDIA

PACKAGE = Path(edgemake.__file__).parent
READERS = ("checkpoint", "tokenizer", "sources", "commands/importer")
STEMS = {re.match("gpt2|[a-z]+", name)[0] for name in (*FAMILIES, *ENCODERS, *MEDIA)}
# The names of a file format, of another tool's program and its default, and of a config's field.
FOREIGN = r"llama2\.?(c|rs)|export_\(?llama|^llama3$|sbert_"


def named(source):
    """Texts in the code that begin a word with a family's name, and imports of a family's file."""
    tree = ast.parse(source)
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) not in docstrings:
            text = re.sub(rf"{FOREIGN}|\w+(Tokenizer|Normalizer|Backend)\w*", "", str(node.value))
        elif isinstance(node, ast.ImportFrom):
            text = ast.unparse(node) if "families" in (node.module or "") else ""
        else:
            continue
        yield from re.findall(rf"(?i)\b(?:{'|'.join(STEMS)})\w*", text)


def test_a_familys_name_is_found():
    source = "from edgemake.families import gemma2\nx = kind == 'llama' or {'qwen3_4b': 1}"
    assert sorted(named(source)) == ["gemma2", "llama", "qwen3_4b"]


def test_no_reader_names_a_family():
    paths = [path for folder in READERS for path in (PACKAGE / folder).glob("*.py")]
    assert [(path.name, name) for path in paths for name in named(path.read_text())] == []
