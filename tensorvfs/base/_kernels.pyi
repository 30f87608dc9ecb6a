def split_records(window: memoryview, longest: int, /) -> tuple[list[bytes], int]:
    """Give the TFRecords up to the first that is cut, damaged or longer, and the bytes they took.

    A processor with no CRC-32C instruction gives none.
    """

def split_block(block: bytes, stop: int, /) -> tuple[list[bytes], list[bytes]] | None:
    """Give the keys and values of a table's block; None if it is malformed or has a long key."""

def split_entries(values: list[bytes], /) -> tuple[list[bytes], bytes]:
    """Give each V2 entry cut down to its type and shape, and its shard, offset, size and CRC.

    The numbers are int64, four to a row. An unusual entry stays whole, and its row is all -1.
    """

def carries(data: memoryview, signs: int, addend: int, /) -> bool:
    """Tell whether any 64-bit word, cleared of ``signs``, gets one back when ``addend`` is added.

    The last word is filled up with zeros.
    """
