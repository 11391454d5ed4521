"""The files that the sampler saved inside one trace file: source files, and compiled objects."""

from kprof.tracefile import layout as fmt

# A trace is untrusted, so these bound the memory that its attachments can take.
_MAX_TOTAL_BYTES = 256 << 20
_MAX_FILES = 100_000


class Attachments:
    """Joins the parts of attachments as they are read. Parts past the limits are left out."""

    def __init__(self) -> None:
        #: The bytes of each source file, by its path in the profiled process.
        self.sources: dict[str, bytearray] = {}
        #: The ELF file of each compiled object, by the id of its MODULE label.
        self.objects: dict[int, bytearray] = {}
        self._bytes_left = _MAX_TOTAL_BYTES

    def add(self, file_type: int, label_id: int, name: str, offset: int, part: bytes) -> None:
        """Add the `part` of a file that starts at byte `offset`.

        `file_type` is one of the ATTACHMENT_ flags. A part that does not continue its file is
        ignored. So of a file that was saved twice, the first copy is kept.
        """
        size = len(name) + len(part)
        if size > self._bytes_left or len(self.sources) + len(self.objects) >= _MAX_FILES:
            return
        self._bytes_left -= size
        if file_type == fmt.ATTACHMENT_SOURCE:
            data = self.sources.setdefault(name, bytearray())
        elif file_type == fmt.ATTACHMENT_OBJECT:
            data = self.objects.setdefault(label_id, bytearray())
        else:
            return
        if offset == len(data):
            data += part
