"""RoBERTa and its multilingual kin: BERT whose positions count on from the padding's id."""

from dataclasses import dataclass, replace

from edgemake.families.bert import Bert
from edgemake.families.common.family import setting
from edgemake.formats.fields import INDEX

(_BERT,) = Bert.SCHEMES
_OUTER = {key: name for key, name in _BERT.outer.items() if name != "pooler"}
_OUTER |= {"classifier.dense": "pooler", "classifier.out_proj": "score"}


@dataclass(frozen=True, kw_only=True)
class Roberta(Bert):
    NAME, CLASSES = "roberta", "Roberta"
    SCHEMES = (replace(_BERT, outer=_OUTER, prefix="roberta."),)
    DROPPED = r"(roberta\.)?(embeddings\.(position|token_type)_ids|pooler\..*)|lm_head\..*"
    TINY = {"plain": {"type_vocab_size": 1}, "other-padding": {"pad_token_id": 3}}

    pad_token_id: int = setting(INDEX, 1)

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    @property
    def pair_types(self) -> None:
        """Its tokenizers give no types: only separators mark a pair."""


class XlmRoberta(Roberta):
    NAME, CLASSES = "xlm-roberta", "XLMRoberta"
    TINY = {"plain": {"type_vocab_size": 1}}


class Camembert(XlmRoberta):
    NAME, CLASSES = "camembert", "Camembert"
