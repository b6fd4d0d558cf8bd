"""All that a plugin imports from edgemake. These names stay; the modules behind them may move."""

from edgemake.backends import get_backend
from edgemake.backends.protocol import Backend, Estimate, Steps
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job, Stage, Step
from edgemake.errors import InputError, Problem, VerificationError
from edgemake.evaluate.examples import Example, read_examples
from edgemake.evaluate.metrics import Metric
from edgemake.evaluate.statistics import share
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.family import FULL, SLIDING, Family, Tensors, setting
from edgemake.families.common.naming import Scheme, hugging_face
from edgemake.families.common.stated import Found
from edgemake.formats.fields import (
    AMOUNT,
    COUNT,
    FLAG,
    FLAGS,
    INDEX,
    NUMBER,
    NUMBERS,
    TEXT,
    TEXTS,
    one_of,
)
from edgemake.formats.quantized import Quantized
from edgemake.graph.builder import Builder, Value
from edgemake.graph.layout import Format
from edgemake.graph.ops import Part, Weight
from edgemake.graph.rope import Rope
from edgemake.graph.spec import Floats
from edgemake.linker.target import Target, Upstream
from edgemake.quant.methods import Method
from edgemake.quant.rounding import round_scale
from edgemake.recipe.schema.backend import CpuOptions, PluginOptions
from edgemake.results import Result
from edgemake.tasks.common.figures import figure, share_right
from edgemake.tasks.common.model import Attempt, Attempts, LoadedModel, Request, Started
from edgemake.tasks.common.samples import PictureTask
from edgemake.tasks.common.task import Task
from edgemake.tasks.common.whole_text import WholeTextTask, sentences
from edgemake.verify.family import check_family

__all__ = [
    "AMOUNT",
    "Attempt",
    "Attempts",
    "Backend",
    "Builder",
    "COUNT",
    "CpuOptions",
    "Decoder",
    "Encoder",
    "Estimate",
    "Example",
    "FLAG",
    "FLAGS",
    "FULL",
    "Family",
    "Floats",
    "Format",
    "Found",
    "INDEX",
    "InputError",
    "Job",
    "LoadedModel",
    "Method",
    "Metric",
    "NUMBER",
    "NUMBERS",
    "Part",
    "PictureTask",
    "PluginOptions",
    "Problem",
    "Quantized",
    "Request",
    "Result",
    "Rope",
    "SLIDING",
    "Scheme",
    "Stage",
    "Started",
    "Step",
    "Steps",
    "TEXT",
    "TEXTS",
    "Target",
    "Task",
    "Tensors",
    "Upstream",
    "Value",
    "VerificationError",
    "Weight",
    "WholeTextTask",
    "check_family",
    "figure",
    "get_backend",
    "hugging_face",
    "one_of",
    "open_tensors",
    "read_examples",
    "round_scale",
    "sentences",
    "setting",
    "share",
    "share_right",
]
