"""The sender's end of SGLang's update group, against torch's own groups."""

import signal

from judges.gpu_ranks import launch


def test_workers_connect_early_or_late_and_ones_death_is_an_exception(device):
    sender, worker = launch("gpu.update_group_jobs:send_and_lose_the_worker", 2, device=device)
    assert worker == -signal.SIGKILL
    assert sender.pop("error").startswith("sending: the sender")
    assert sender == {"lazy": "True", "eager": "True", "dies": "True", "still computes": 6}
