"""The containers that HDF5 keeps links, attributes and chunk addresses in: B-trees, heaps and paged arrays."""

from collections.abc import Callable, Iterator

from ckptfs.adapters.containers.hdf5.superblock import Cursor, Hdf5File, damaged

_MAX_DEPTH = 64
_CHECKSUM = 4


def old_tree(file: Hdf5File, address: int | None, key_size: int, above: int = _MAX_DEPTH) -> Iterator[Cursor]:
    """The leaf entries of a version 1 B-tree: each a key and an address."""
    head = file.at(address, 4, b"TREE").skip(1)
    level, count = head.number(), head.number(2)
    if level >= above:
        raise damaged("B-tree")
    size = key_size + file.address_size
    node = file.at(head.origin + 8 + 2 * file.address_size, count * size)
    for _ in range(count):
        entry = node.part(size)
        if level:
            yield from old_tree(file, entry.skip(key_size).address(), key_size, level)
        else:
            yield entry


def new_tree(file: Hdf5File, address: int | None) -> Iterator[Cursor]:
    """The records of a version 2 B-tree, in no particular order."""
    head = file.at(address, 14 + file.address_size, b"BTHD").skip(2)
    node_size, record_size, depth = head.number(4), head.number(2), head.number(2)
    if not 0 < record_size < node_size - 10 or depth > _MAX_DEPTH:
        raise damaged("B-tree")
    # The width of each counter follows from the most that a full subtree could hold.
    capacity = (node_size - 10) // record_size
    count_size, total_sizes = _bytes_for(capacity), [0]
    for _ in range(depth):
        pointer = file.address_size + count_size + total_sizes[-1]
        records = (node_size - 10 - pointer) // (record_size + pointer)
        capacity = (records + 1) * capacity + records
        total_sizes.append(_bytes_for(capacity))
    pending = [(head.skip(2).address(), head.number(2), depth)]
    while pending:
        address, count, depth = pending.pop()
        if address is None:
            continue
        children = count + 1 if depth else 0
        pointer = file.address_size + count_size + total_sizes[depth - 1]
        node = file.at(address, 2 + count * record_size + children * pointer, b"BTIN" if depth else b"BTLF").skip(2)
        yield from (node.part(record_size) for _ in range(count))
        for _ in range(children):
            child = node.part(pointer)
            pending.append((child.address(), child.number(count_size), depth - 1))


def fractal_heap(file: Hdf5File, address: int | None) -> Callable[[Cursor], Cursor]:
    """Finds the objects of a heap by their IDs."""
    addresses, lengths = file.address_size, file.length_size
    head = file.at(address, 18 + 3 * addresses + 12 * lengths, b"FRHP").skip(3)
    filtered = head.number(2)
    huge_tree = head.skip(5 + lengths).address()
    width = head.skip(addresses + 9 * lengths).number(2)
    first_size, largest_direct, offset_size = head.length(), head.length(), (head.number(2) + 7) // 8
    root, root_rows = head.skip(2).address(), head.number(2)
    if filtered or not width or not first_size or largest_direct < first_size:
        raise damaged("heap")
    records = new_tree(file, huge_tree) if huge_tree is not None else ()
    huge = {}
    for record in records:
        file.count_structures()
        at, size, key = record.address(), record.length(), record.length()
        huge[key] = at, size

    def find(identifier: Cursor) -> Cursor:
        flags = identifier.number()
        if flags >> 4 == 2:
            return identifier.part((flags & 15) + 1)
        if flags >> 4 == 1:
            return file.at(*huge.get(identifier.number(identifier.left), (None, 0)))
        offset, block, indirect = identifier.number(offset_size), root, root_rows > 0
        while indirect:  # a table of blocks: two rows of the first size, and each later row twice the last
            row = (offset // (width * first_size)).bit_length()
            size = first_size << max(row - 1, 0)
            column, offset = divmod(offset - (width * size if row else 0), size)
            table = file.check(block, 0) + 5 + addresses + offset_size
            block = file.at(table + (row * width + column) * addresses, addresses).address()
            indirect = size > largest_direct
        return file.at(file.check(block, 0) + offset, identifier.number(identifier.left))

    return find


def global_heap(file: Hdf5File, address: int | None) -> dict[int, bytes]:
    """The objects of one collection, by number."""
    head = file.at(address, 4 + file.length_size, b"GCOL").skip(4)
    body = file.at(head.origin + len(head.data), head.length() - len(head.data))
    objects = {}
    while body.left >= 8 + file.length_size and (number := body.number(2)):
        file.count_structures()
        size = body.skip(6).length()
        objects[number] = body.take(size + -size % 8)[:size]
    return objects


def fixed_array(file: Hdf5File, address: int | None) -> Iterator[tuple[int, Cursor]]:
    """The entries that were written, with their positions."""
    head = file.at(address, 4 + file.length_size + file.address_size, b"FAHD").skip(2)
    size, page, count, block = head.number(), 1 << head.number(), head.length(), head.address()
    if block is None:
        return
    start = block + len(file.at(block, 2 + file.address_size, b"FADB").data)
    if count <= page:
        yield from _entries(file, start, size, 0, count)
        return
    pages = -(-count // page)
    written = file.at(start, (pages + 7) // 8).data
    for number in range(pages):
        if _bit(written, number):
            at = start + len(written) + _CHECKSUM + number * (page * size + _CHECKSUM)
            yield from _entries(file, at, size, number * page, min(page, count - number * page))


def extensible_array(file: Hdf5File, address: int | None) -> Iterator[tuple[int, Cursor]]:
    """The entries that were written, with their positions."""
    addresses = file.address_size
    head = file.at(address, 8 + 6 * file.length_size + addresses, b"EAHD").skip(2)
    size, bits, first, smallest, pointers, page_bits = head.take(6)
    root = head.skip(6 * file.length_size).address()
    if root is None:
        return
    page, prefix = 1 << page_bits, 6 + addresses + (bits + 7) // 8
    start = root + len(file.at(root, 2 + addresses, b"EAIB").data)
    yield from _entries(file, start, size, 0, first)
    # Runs of data blocks grow by turns in block size and in number. The root lists the first runs' blocks itself.
    runs, inline_runs = 2 + bits - smallest.bit_length(), 2 * (pointers.bit_length() - 1)
    index = file.at(start + first * size, (2 * (pointers - 1) + runs - inline_runs) * addresses)
    for run in range(runs):
        blocks, count = 1 << run // 2, smallest << (run + 1) // 2
        pages = count // page if count > page else 0
        table, written = index, b""
        if run >= inline_runs:
            if (at := index.address()) is None:
                first += blocks * count
                continue
            written = file.at(at + prefix, blocks * ((pages + 7) // 8)).data
            table = file.at(at + prefix + len(written), blocks * addresses)
        for number in range(blocks):
            block = table.address()
            if block is not None and not pages:
                yield from _entries(file, block + prefix, size, first, count)
            elif block is not None:
                for leaf in range(pages):
                    if _bit(written, number * pages + leaf):
                        at = block + prefix + _CHECKSUM + leaf * (page * size + _CHECKSUM)
                        yield from _entries(file, at, size, first + leaf * page, page)
            first += count


def _entries(file: Hdf5File, address: int, size: int, first: int, count: int) -> Iterator[tuple[int, Cursor]]:
    if size < file.address_size:
        raise damaged("chunk index")
    block = file.at(address, count * size)
    return ((first + number, block.part(size)) for number in range(count))


def _bit(bits: bytes, number: int) -> bool:
    if number >= 8 * len(bits):
        raise damaged("chunk index")
    return bool(bits[number // 8] & 0x80 >> number % 8)


def _bytes_for(value: int) -> int:
    return (value.bit_length() + 7) // 8
