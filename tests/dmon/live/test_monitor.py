from dmon.live.updater import UpdaterState
from tests.logs import write_run


def test_the_monitor_waits_for_a_run_follows_it_and_replays_it_on_request(tmp_path, watch):
    watched = watch(tmp_path)
    watched.until_it_says("Waiting for a run")
    assert watched.monitor.updater.state is UpdaterState.WAITING

    write_run(tmp_path / "run", steps=20)
    watched.catches_up(20)
    assert watched.monitor.updater.state is UpdaterState.LIVE

    watched.monitor.control_playback(lambda playback, timeline: playback.at(timeline.start, timeline))
    watched.until(lambda update: update.playback)
    assert watched.monitor.updater.state is UpdaterState.REPLAYING

    watched.monitor.control_playback(lambda playback, timeline: None)
    watched.until(lambda update: update.playback is None)
    assert watched.monitor.updater.state is UpdaterState.LIVE
