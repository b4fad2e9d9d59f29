"""Which stage keeps a loop waiting, and what to try."""

from collections.abc import Mapping

_NOTICEABLE = 0.05  # of the loop's time
_BUSY = 0.5  # of the loop's time, for this host's own input to be the cause
_SETTINGS = {
    "fetching": "keep the data nearer, or in a bucket, shuffle by hg.Blocks; try a higher prefetch",
    "decoding": "try more workers, or read_threads if it releases the GIL",
    "the transform": "try more workers, or read_threads if it releases the GIL",
    "stacking": 'return arrays or flat dicts of them, and give unused leaves the partition "skip"',
    "the wrapped iterator": "give it more workers or threads of its own, or use hg.Loader",
    "lifting": "use smaller dtypes and fewer leaves, and convert on the device",
}


def advice(
    elapsed: float, waited: float, own: Mapping[str, float], last_host: tuple[int, float] | None
) -> str | None:
    """`own` has the seconds that each stage held this host's input up for. `last_host` is the peer
    that most often arrives last, and in what share of the rounds, if that is a peer.
    """
    if waited <= _NOTICEABLE * elapsed:
        return None
    found = f"the loop waits for input {waited / elapsed:.0%} of the time"
    stage = max(own, key=own.__getitem__)
    if sum(own.values()) > _BUSY * elapsed:
        return f"{found}, mostly on {stage}: {_SETTINGS[stage]}"
    if last_host is not None and last_host[1] > _BUSY:
        return f"{found}, on a slow peer: look at the stats of host {last_host[0]}"
    return f"{found}, though no stage is slow on average: try a higher prefetch"
