"""A cluster, as a notebook shows it."""

from __future__ import annotations

from ..runtime.context import Context
from ..runtime.report import format_size
from . import markup


def cluster_html(context: Context) -> str:
    """Describes a cluster from what the master already knows, without waiting for any node."""
    title = "View of a cluster" if context.scope.outer else "Cluster"
    if context.engine.closed:
        return markup.card(title, "closed")
    try:
        devices = context.fleet.within(context.scope)
    except Exception as error:  # of the user's `devices=`
        return markup.card(title, "its devices cannot be listed", markup.failure(repr(error)))
    nodes = len({device.link for device in devices})
    summary = f"{_counted(len(devices), 'device')} on {_counted(nodes, 'node')}"
    rows = (
        (
            device.name,
            device.record.model,
            f"{device.record.platform} {device.record.driver}",
            format_size(device.record.memory),
            device.link.address,
        )
        for device in devices
    )
    absent = (each for each in list(context.fleet.members.contacts.values()) if not each.is_live)
    return markup.card(
        title,
        summary if devices else "no devices",
        markup.table(("device", "model", "driver", "memory", "address"), rows),
        markup.notes(
            f"{each.label} is not connected: {each.problem or 'it has not answered yet'}"
            for each in absent
        ),
    )


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
