"""One file a family. Nothing outside this package names one, and nothing lists them."""

from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.media import Media
from edgemake.plugins.registry import Registry

# By `model_type`.
FAMILIES = Registry[type[Decoder]]("family", Decoder, __name__, classes=True)
ENCODERS = Registry[type[Encoder]]("family", Encoder, __name__, classes=True)
MEDIA = Registry[type[Media]]("family", Media, __name__, classes=True)
