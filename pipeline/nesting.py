"""JSON that is nested more deeply than Python can follow.

Any tenant can store a pod whose `managedFields` are 10,000 levels deep. Refusing it would blind
every list and watch of pods, so the deep part, which nothing here reads, is cut out instead.
"""

MAX_DEPTH = 10_100
"""The API server's own limit, and room for the lists and events around an object."""
_KEPT_DEPTH = 64
_BLOCK = 2**16


def flattened(data: bytes) -> bytes:
    """The same document, with what lies deep left empty. Raises ValueError past the limit.

    It counts brackets in arrays, so that no shape of document costs a step of Python for each.
    """
    import numpy as np  # An agent needs it for nothing else.

    given = np.frombuffer(data, np.uint8)
    if b"\\" in data:  # Blank the escapes, so that each quote that is left starts or ends a string.
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    kept, depth, in_string = [], 0, False
    for start in range(0, len(data), _BLOCK):
        block = np.frombuffer(data[start : start + _BLOCK], np.uint8)
        quoted = np.logical_xor.accumulate(block == ord('"')) ^ in_string
        opens = ((block == ord("{")) | (block == ord("["))) & ~quoted
        closes = ((block == ord("}")) | (block == ord("]"))) & ~quoted
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) + depth
        if depths.max() > MAX_DEPTH:
            raise ValueError(f"JSON is nested too deeply; the limit is {MAX_DEPTH} levels")
        kept.append(given[start : start + _BLOCK][depths - opens < _KEPT_DEPTH].tobytes())
        depth, in_string = int(depths[-1]), bool(quoted[-1])
    if depth:
        raise ValueError("JSON is nested too deeply, and cut short")
    return b"".join(kept)
