"""Finding the arrays that ``dims``, ``attrs`` and ``encoding`` mean, among those of all ranks."""

from collections.abc import Iterable, Iterator

from ...storage.contents import ArrayEntry, Contents, Entry
from ...storage.extras import Attributes, Extras
from ...storage.names import Finder, plain, shown
from .arguments import Request
from .encodings import NO_ENCODING, Encoding, encoded


def extras_of(request: Request, contents: Contents, *, strict: bool) -> Extras:
    """Resolve the names and patterns. If ``strict``, each must mean something."""
    names = _Names(request, contents, strict)
    dims, attrs, encoders = _dims(request, names), _attrs(request, names), {}
    encodings = _encodings(request, names, dims)
    for entry in contents.arrays:
        if (path := entry.path) in attrs or path in encodings:
            encoding = encodings.get(path, NO_ENCODING)
            attrs[path], encoder = encoded(entry, attrs.get(path, {}), encoding)
            if encoder is not None:
                encoders[path] = encoder
    return Extras(dims, attrs, request.compression, request.max_file_bytes, encoders)


class _Names:
    def __init__(self, request: Request, contents: Contents, strict: bool) -> None:
        self.strict = strict
        self.named = {"/".join(map(plain, entry.keys)): entry for entry in contents.entries}
        self.coordinates = [self.named[name] for name in request.coords]
        not_matched = {entry.keys for entry in self.coordinates}
        self.arrays = {e.keys: e for e in contents.arrays if e.keys not in not_matched}
        self._finder = Finder(list(self.arrays.values()))

    def exact(self, texts: Iterable[str]) -> Iterator[tuple[str, Entry]]:
        """Yield the texts that are names, each with its array or group."""
        return ((t, self.named[t.strip("/")]) for t in texts if t.strip("/") in self.named)

    def matching(self, pattern: str, option: str) -> list[ArrayEntry]:
        """Return the arrays that a pattern names, or that lie in the group that it names."""
        found = self._finder.find(pattern.strip("/") or "*")
        if self.strict and not found and pattern.strip("/*"):
            some = ", ".join(map(shown, list(self.arrays)[:5])) + ", ..." * (len(self.arrays) > 5)
            raise ValueError(
                f"{option} has {pattern!r}, which matches none of the arrays: {some or 'none'}"
            )
        return [self.arrays[keys] for keys in sorted(found, key=str)]


def _dims(request: Request, names: _Names) -> dict[str, tuple[str, ...]]:
    """A name comes first; then the first pattern that has as many axes as the array."""
    dims: dict[str, tuple[str, ...]] = {e.path: (str(e.keys[0]),) for e in names.coordinates}
    exact = {t: e for t, e in names.exact(request.dims) if isinstance(e, ArrayEntry)}
    for text, entry in exact.items():
        if len(request.dims[text]) != len(entry.shape):
            raise _misfit(text, request.dims[text], entry)
        dims.setdefault(entry.path, request.dims[text])
    for text, axes in request.dims.items():
        matches = [] if text in exact else names.matching(text, "dims")
        fitting = [entry for entry in matches if len(entry.shape) == len(axes)]
        unnamed = [entry for entry in matches if entry.shape and entry.path not in dims]
        if names.strict and unnamed and not fitting:
            raise _misfit(text, axes, unnamed[0])
        for entry in fitting:
            dims.setdefault(entry.path, axes)
    used = {name for axes in dims.values() for name in axes}
    for entry in names.arrays.values():
        if len(entry.shape) == 1 and (name := plain(entry.keys[-1])) in used:
            dims.setdefault(entry.path, (name,))
    return dims


def _attrs(request: Request, names: _Names) -> dict[str, Attributes]:
    """All matches add up. For one attribute a name comes first; then the first pattern."""
    exact = dict(names.exact(request.attrs))
    attrs: dict[str, Attributes] = {}
    for text in sorted(request.attrs, key=lambda text: text not in exact):
        for entry in [exact[text]] if text in exact else names.matching(text, "attrs"):
            for name, attribute in request.attrs[text].items():
                attrs.setdefault(entry.path, {}).setdefault(name, attribute)
    return attrs


def _encodings(
    request: Request, names: _Names, dims: dict[str, tuple[str, ...]]
) -> dict[str, Encoding]:
    """A name comes first; then the first pattern that suits the array. None suits a coordinate."""
    exact = {t: e for t, e in names.exact(request.encoding) if isinstance(e, ArrayEntry)}
    encodings = {entry.path: request.encoding[text] for text, entry in exact.items()}
    for text, encoding in request.encoding.items():
        matches = [] if text in exact else names.matching(text, "encoding")
        suited = [
            entry
            for entry in matches
            if encoding.suits(entry.dtype) and dims.get(entry.path) != (plain(entry.keys[-1]),)
        ]
        if names.strict and matches and not suited and text.strip("/*"):
            raise ValueError(
                f"a pattern in encoding leaves out coordinates and arrays of another kind of "
                f"dtype, and {text!r} matches only such; give {shown(matches[0].keys)} by its name"
            )
        for entry in suited:
            encodings.setdefault(entry.path, encoding)
    return encodings


def _misfit(text: str, axes: tuple[str, ...], entry: ArrayEntry) -> ValueError:
    return ValueError(
        f"dims needs a name for each axis, but dims[{text!r}] is {axes} and {shown(entry.keys)} "
        f"has shape {entry.shape}"
    )
