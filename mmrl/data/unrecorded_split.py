"""The first release's hold-out, for runs that record no split. Any change would make them train on their tests."""

from collections import Counter
from collections.abc import Sequence

from mmrl.data.fingerprints import content_keys
from mmrl.data.split import SourceOf
from mmrl.data.units import linked
from mmrl.errors import InputError
from mmrl.grouping import grouped
from mmrl.seeds import derive_seed
from mmrl.types import Task

_MOST_HELD_OUT = 1000


def hold_out(tasks: Sequence[Task], share: float, source_of: SourceOf) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. The choice depends on their content, not on a seed or on row order.

    Each source has tasks on both sides, if that takes no more than about twice the share.
    """
    clusters = _clusters(tasks)
    if len(clusters) < 2:
        raise InputError("Nothing can be held out of these rows, so they are not those that the run was trained on.")
    wanted = min(max(1, round(share * len(tasks))), _MOST_HELD_OUT)
    sizes = Counter(map(source_of, tasks))
    training = sizes.copy()
    held: set[Task] = set()

    def hold(cluster: list[Task], sparing: bool = True) -> None:
        taken = Counter(map(source_of, cluster))
        if not sparing or all(count < training[source] for source, count in taken.items()):
            held.update(cluster)
            training.subtract(taken)

    def fill(sparing: bool) -> None:
        for cluster in clusters:
            size = len(held) + len(cluster)
            if abs(size - wanted) < abs(len(held) - wanted) and size < len(tasks) and cluster[0] not in held:
                hold(cluster, sparing)

    if len(sizes) > 1:
        for cluster in sorted(clusters, key=len):
            fits = len(held) + len(cluster) <= min(2 * wanted + 1, _MOST_HELD_OUT)
            if fits and any(training[source] == sizes[source] for source in map(source_of, cluster)):
                hold(cluster)
    fill(sparing=True)
    if len(sizes) > wanted > len(held):  # nearly every row is a source of its own
        fill(sparing=False)
    if not held:
        smallest = min(clusters, key=len)
        held.update(smallest)
    return [task for task in tasks if task not in held], [task for task in tasks if task in held]


def _clusters(tasks: Sequence[Task]) -> list[list[Task]]:
    contents = {task: content_keys(task, signed=True) for task in tasks}
    links = linked(contents.values())
    clusters = grouped(tasks, lambda task: links[contents[task][0]])
    return [clusters[root] for root in sorted(clusters, key=lambda root: derive_seed(min(links.subset(root))))]
