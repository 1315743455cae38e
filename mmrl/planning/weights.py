"""What a rank holds all the time, and what an update adds for its weights, under each backend."""

from mmrl.planning.activations import FLOAT
from mmrl.planning.shape import Weights
from mmrl.planning.workload import Workload

Parts = dict[str, int]  # bytes, by what takes them

_NF4 = 0.5 + 1 / 64 + 4 / 64 / 256  # a weight, its block's 8-bit scale, and the scale of those
_EIGHT_BITS = 1 + FLOAT / 256  # a moment, and its block's scale
_DDP_BUCKET, _ZERO_BUCKET = 2**25, 2**26  # values in one message
_ROBOT_VALUES, _BINS = 8, 256  # of a usual move, and the choices for each


def resident(work: Workload) -> Parts:
    """The bytes that a rank always holds: the model, the optimiser's state and the KL reference."""
    config, ranks, backend = work.config, work.ranks, work.backend
    trained, layered = _trained(work), _layered(work)
    own = trained // ranks if work.shards_weights else trained
    frozen = _frozen_bytes(work, work.shape.weights)
    if work.shards_weights:  # the frozen weights outside the language model's layers stay whole
        frozen -= _frozen_bytes(work, layered) * (ranks - 1) // ranks
    moments = 2 * FLOAT * trained
    if config.train.optimizer == "adamw_8bit":  # the embeddings' moments stay float32
        table = work.shape.trained_table
        moments = int(2 * (_EIGHT_BITS * (trained - table) + FLOAT * table))
    if backend.startswith("zero"):  # DeepSpeed steps a flat copy of its share
        moments += FLOAT * trained
    return {
        "frozen weights": frozen,
        "trained weights": FLOAT * own,
        "optimiser": moments if backend == "ddp" else moments // ranks,
        "reference": FLOAT * own * config.algorithm.needs("reference"),
        "sampler's copy": copy_bytes(work) * bool(config.rollout.staleness),
    }


def copy_bytes(work: Workload) -> int:
    """The bytes of the copy that a sharded or asynchronous policy samples from. For vLLM, only its tower's."""
    shape, layered = work.shape, _layered(work)
    if not (work.shards_weights or work.config.rollout.staleness):
        return 0
    if work.config.rollout.sampler == "vllm":
        return work.value_bytes * (shape.tower.weights.trained + shape.connector.weights.trained)
    trained = work.value_bytes * _narrow(work) + FLOAT * (_trained(work) - _narrow(work))
    return trained + _frozen_bytes(work, layered) * work.shards_weights


def gradient_bytes(work: Workload) -> int:
    return FLOAT * _trained(work) // (1 if work.backend == "ddp" else work.ranks)


def exchanged_bytes(work: Workload) -> int:
    """The bytes of gathered weights, and of whole gradients on their way to other ranks, during a pass."""
    trained, layers = _trained(work), [layer.weights for layer in work.shape.language.layers]
    if work.ranks == 1:
        return 0
    if work.backend == "ddp":
        return FLOAT * min(trained, max(_DDP_BUCKET, work.shape.weights.largest))
    buckets = 2 * FLOAT * min(trained, _ZERO_BUCKET)
    if work.backend == "zero2":
        return buckets
    gathered = work.value_bytes if work.backend == "fsdp2" else FLOAT
    frozen, own = (max((getattr(layer, kind) for layer in layers), default=0) for kind in ("frozen", "trained"))
    # One layer runs while the next arrives, and the one before it sends its gradient.
    layer = 2 * (work.value_bytes * frozen + gathered * own) + (gathered + FLOAT) * own
    return layer + _loose_bytes(work) + (buckets if work.backend == "zero3" else 0)


def loose_gradient_bytes(work: Workload) -> int:
    """The bytes of weights outside the language model's layers, whose gradients stay whole until a pass ends."""
    if work.backend == "ddp":
        return 0
    return _loose_bytes(work) + FLOAT * (_trained(work) - _layered(work).trained) * (work.backend == "fsdp2")


def unsharded_bytes(work: Workload) -> int:
    """The bytes that are whole while the model is being sharded: one layer, and all outside the layers."""
    if not work.shards_weights:
        return 0
    layers = (layer.weights for layer in work.shape.language.layers)
    layer = max((FLOAT * own.trained + _frozen_bytes(work, own) for own in layers), default=0)
    return layer + FLOAT * (_trained(work) - _layered(work).trained)


def saving_bytes(work: Workload) -> int:
    """The extra bytes of saving: twice the largest sharded tensor, since each is gathered before it is written."""
    largest = max((stack.weights.largest for stack in work.shape.stacks if stack.is_full), default=0)
    return 0 if work.backend == "ddp" else 2 * FLOAT * largest


def robot_features(work: Workload) -> int:
    """How many values an action head reads of one observation."""
    robot, shape, lengths = work.config.robot, work.shape, work.lengths
    if shape.expert.layers:
        return shape.language.width
    cells = lengths.images // max(1, lengths.image) * robot.grid**2
    widths = {"tower": cells * shape.tower.width, "language": (cells + 1) * shape.language.width}
    return sum(widths[name] for name in robot.reads)


def _trained(work: Workload) -> int:
    config, robot = work.config, work.config.robot
    if config.writes_text:
        return work.shape.weights.trained + work.shape.has_critic * (work.shape.language.width + 1)
    trunks = (not work.shape.expert.layers) + bool(robot.residual) + work.shape.has_critic
    outputs = robot.chunk * _ROBOT_VALUES * (_BINS if robot.head == "bins" else 1)
    features = robot_features(work)
    return work.shape.weights.trained + robot.width * (trunks * (features + robot.width) + outputs) + 2 * features


def _loose_bytes(work: Workload) -> int:
    """The trained weights outside the language model's layers, gathered. FSDP2 rounds those of linear layers."""
    layered = _layered(work)
    rounded = (_narrow(work) - layered.cast) * (work.backend == "fsdp2")
    return work.value_bytes * rounded + FLOAT * (_trained(work) - layered.trained - rounded)


def _narrow(work: Workload) -> int:
    """The number of trained weights that a copy holds in the model's dtype, as `mmrl.models.precision` finds them."""
    shape = work.shape
    return shape.weights.cast - shape.expert.weights.cast - shape.trained_table * shape.is_tied


def _layered(work: Workload) -> Weights:
    """The weights that are gathered a layer at a time. A robot's policy gathers all of its own around a pass."""
    return Weights.total(layer.weights for layer in work.shape.language.layers if work.config.writes_text)


def _frozen_bytes(work: Workload, weights: Weights) -> int:
    return int(work.value_bytes * weights.frozen + _NF4 * weights.quantized)
