"""Completes which host each rank ran on, from the fact that launchers give each node a block of ranks."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise

# No node runs more ranks than this.
MAX_NODE_SIZE = 1024
# Kubeflow's pods, of which the master comes first, and the numbered pods of a Job or a StatefulSet.
_POD = re.compile(r"[a-z\d-]+?-(?:(?P<role>master|worker|launcher)|node-\d+)-(?P<index>\d{1,6})")


def is_pod(name: str) -> bool:
    return bool(_POD.fullmatch(name))


def pod_numbers(hosts: Iterable[str]) -> dict[int, str]:
    """The pods among these hosts, by their number as a node of the job."""
    pods = [pod for pod in map(_POD.fullmatch, hosts) if pod and pod["role"] != "launcher"]
    masters = any(pod["role"] == "master" for pod in pods)
    return {int(pod["index"]) + (masters and pod["role"] == "worker"): pod[0] for pod in pods}


def spans(node_of: Mapping[int, Hashable]) -> dict[Hashable, range] | None:
    """Each node's ranks from its lowest known to its highest, or None if ranks are dealt out in turn."""
    ranks = defaultdict(list)
    for rank, node in node_of.items():
        ranks[node].append(rank)
    found = {node: range(min(its), max(its) + 1) for node, its in ranks.items()}
    ordered = sorted(found.values(), key=lambda span: span.start)
    overlap = any(one.stop > following.start for one, following in pairwise(ordered))
    return None if overlap or any(len(span) > MAX_NODE_SIZE for span in ordered) else found


def node_size(
    firsts: Iterable[int], blocks: list[dict[Hashable, range]], at_least: int, at_most: int
) -> int | None:
    """The ranks on a node, if only one number fits the ranks that begin a node and those that share one."""
    starts = set(firsts)
    for by_node in blocks:
        starts |= {span.start for span in by_node.values()} & {span.stop for span in by_node.values()}
        at_least = max([at_least, *map(len, by_node.values())])
    step = math.gcd(*starts)
    sizes = [
        size for size in range(max(at_least, 1), min(step, at_most, MAX_NODE_SIZE) + 1) if step % size == 0
    ]
    return sizes[0] if len(sizes) == 1 else None


def hosts_of_nodes(
    known: dict[int, str], numbered: dict[int, str], named: set[str], count: int | None
) -> dict[int, str]:
    """Adds to the hosts that are `known` by their node's number.

    Slurm's tasks and Kubernetes' pods are `numbered` too, and count as nodes unless a known one differs.
    If one of `count` nodes and one of all `named` hosts are left, they are the same.
    """
    agreed = [number for number in known if numbered.get(number) == known[number]]
    differs = any(host in numbered.values() for number, host in known.items() if number not in agreed)
    hosts = {**numbered, **known} if agreed and not differs else dict(known)
    nodes_left, hosts_left = set(range(count or 0)) - hosts.keys(), named - set(hosts.values())
    if len(nodes_left) == len(hosts_left) == 1:
        hosts[nodes_left.pop()] = hosts_left.pop()
    return hosts
