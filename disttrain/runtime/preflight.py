"""The ranks compare their machines before any collective, through the launcher's store.

A rank that failed alone at this point would leave the others waiting in `init_process_group`.
"""

import json
import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from disttrain.errors import ConfigurationError
from disttrain.runtime import hardware, network, process_group
from disttrain.runtime.hardware import DeviceInfo

# Every rank's, once the call has been taken.
device_infos: list[DeviceInfo] = []


def take(device: torch.device, check_machine: Callable[[], None], may_share: bool, timeout: timedelta | None) -> None:
    """Raise on all ranks if the launch cannot work, and else point gloo to the other machines."""
    problem = None
    try:
        check_machine()
        network.check_setting()
    except ConfigurationError as error:
        problem = str(error)
    address = network.address_towards(os.environ.get("MASTER_ADDR"))
    answers = _gather([problem, address, hardware.device_info(device)], timeout)
    problems, addresses, places = zip(*answers, strict=True)
    if problem := next(filter(None, problems), None):
        raise ConfigurationError(problem)
    found = [DeviceInfo(*place) for place in places]
    hardware.check_devices(found, may_share)
    network.choose_interface(address, addresses)
    device_infos.extend(found)


def _gather(answer: list[object], timeout: timedelta | None) -> list[list[object]]:
    meeting = process_group.meeting_place(timeout)
    if meeting is None:
        return [answer]
    store = dist.PrefixStore("disttrain/roll-call", meeting.store)
    store.set(str(meeting.rank), json.dumps(answer))
    if meeting.rank == 0:
        # The answers are joined here, so that the store serves two reads per rank and not one per pair of ranks.
        answers = store.multi_get([str(rank) for rank in range(meeting.size)])
        store.set("all", json.dumps([json.loads(text) for text in answers]))
    return list(json.loads(store.get("all")))
