"""Everything that patches torch inside a rank. docs/scripts.md says what a script can expect.

Observing: `loop` follows backward passes and steps, with `loaders`, `inputs`, `losses` and `waiting`, and
`steps` makes the records. Changing: `role` decides whether to; then `parallel` keeps `replicas` equal,
`sharding` shares out the data, and `saving` and `side_effects` touch the disk once.
"""

from collections.abc import Callable

from harness.context import Context
from harness.training import devices, side_effects
from harness.training.loaders import Loaders
from harness.training.loop import Loop
from harness.training.models import Models
from harness.training.parallel import Parallel
from harness.training.peers import Peers
from harness.training.randomness import Seeds
from harness.training.role import Role
from harness.training.saving import Saving
from harness.training.sharding import Sharding

_at_finish: list[Callable[[], None]] = []


def install(context: Context) -> None:
    """Before the script runs."""
    role, peers, models = Role(context), Peers(context), Models()
    seeds, saving = Seeds(context, role, peers), Saving(context, role, peers)
    sharding = parallel = None
    role.install()
    if role.manages:
        peers.start()
        role.on_step_back.append(peers.stop)
        _at_finish.append(peers.stop)
        devices.install(context, role)
        sharding = Sharding(context, role, peers, models, seeds)
        sharding.install()
        parallel = Parallel(context, role, peers, models, seeds)
        parallel.replicas.install()
        _at_finish.append(lambda: parallel.finish() if context.clean_exit else None)
        side_effects.install(role, peers, saving)
    loaders = Loaders(context, sharding, models)
    loaders.install()
    Loop(context, models, loaders, parallel).install()
    saving.install()
    _at_finish.insert(0, saving.finish)
    seeds.install()
    context.resumable.update(data=loaders, seeds=seeds)


def finish(context: Context) -> None:
    """After the script has ended, in whatever way. Raises Refusal if the ranks' weights differ."""
    while _at_finish:
        _at_finish.pop(0)()
