"""Helpers that corrupt a bank's storage directly, in a directory or on a server."""

from pathlib import Path

import numpy as np

from easylens.bank.schema import Points
from qdrant_server import send_request


def send_collection_request(bank, method, path, body=None):
    url, name = bank.location.rsplit("/", 1)
    return send_request(url, method, f"collections/{name}.{path}", body)


def overwrite_entry(bank, number, data):
    """Replace log entry `number` with `data`, or delete it if `data` is None."""
    if "://" not in bank.location:
        path = Path(bank.location, "log", f"{number:08d}.json")
        if data is None:
            path.unlink()
        else:
            path.write_bytes(data)
    elif data is None:
        send_collection_request(bank, "POST", "log/points/delete?wait=true", {"points": [number]})
    else:
        body = {"points": [number], "payload": {"state": data.decode()}}
        send_collection_request(bank, "POST", "log/points/payload?wait=true", body)


def corrupt_part(bank, target, version=None):
    """Overwrite `target`, which is "manifest", a group name or a table name, and return the part's name."""
    snapshot = bank.open_snapshot(version)
    manifest = snapshot.manifest
    if target in manifest.tables:
        points = snapshot.read_points(target)
        name = manifest.part_names[manifest.tables[target].vectors_digest]
        bank.store.put_points(name, Points(np.zeros_like(points.vectors), points.columns, points.filter_by))
    else:
        name = snapshot.version.manifest if target == "manifest" else manifest.part_names[manifest.groups[target]]
        bank.store.put_blob(name, b"")
    return name
