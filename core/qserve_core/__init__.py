"""The plugin contract. Everything that a plugin may rely on is named here."""

from .arrays import FLOAT_NAMES, Array, FloatName, Floats, Indices
from .checkpoint import Checkpoint, StoredTensor, mapped_array
from .dtypes import DtypePolicy
from .errors import CheckpointError, PluginError, QServeError, RequestError
from .files import map_file, part_names, read_json
from .hooks import CONTRACT, Claim, Format, hookimpl
from .linear import Kernel, LinearMethod, Target
from .loader import WeightLoader
from .packed import Encoding, PackedWeight, Plain, Segment, Slab
from .peers import Peer, PeerSession
from .registry import Detection, Plugin, Registry, installed_plugins
from .spec import Activation, Architecture, ExpertSpec, LayerSpec, ModelSpec, Rope
from .vocabulary import TokenType, Vocabulary, sentencepiece_tokenizer, whole_tokens

__all__ = [
    "CONTRACT", "FLOAT_NAMES", "Activation", "Architecture", "Array", "Checkpoint", "CheckpointError", "Claim",
    "Detection", "DtypePolicy", "Encoding", "ExpertSpec", "FloatName", "Floats", "Format", "Indices", "Kernel",
    "LayerSpec", "LinearMethod", "ModelSpec", "PackedWeight", "Peer", "PeerSession", "Plain", "Plugin", "PluginError",
    "QServeError", "Registry", "RequestError", "Rope", "Segment", "Slab", "StoredTensor", "Target", "TokenType",
    "Vocabulary", "WeightLoader", "hookimpl", "installed_plugins", "map_file", "mapped_array", "part_names",
    "read_json", "sentencepiece_tokenizer", "whole_tokens",
]  # fmt: skip
