"""The read-only containers that `share` puts in the place of lists, tuples and dicts.

Each passes for its original in ``isinstance``, so that a program takes the branch it took before.
Whatever makes a new container from one, such as a slice, a sum, a copy or a pickle, makes an
ordinary one. Only a child that is being started is sent the stand-in itself.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator, KeysView, ValuesView
from multiprocessing import context
from pickle import loads
from typing import TYPE_CHECKING, Any, NoReturn

from .._shared_list.mapping import Items, SharedDict
from .._shared_list.sequence import SharedList
from .store import Place, Store
from .watch import way_out


def _on_a_copy(operation: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: "StandIn", other: Any) -> Any:
        operands = [each.copy() if isinstance(each, StandIn) else each for each in (self, other)]
        return operation(*(operands[::-1] if is_reflected else operands))

    return method


class StandIn:
    _kind: Any
    _store: Store
    _name: str  # as `skip` would give it
    _made_from: tuple[Any, ...]
    copy: Callable[[], Any]  # an ordinary container with the same items

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        """For programs that call ``type(container)(items)``."""
        return cls._kind(*arguments, **options)

    if not TYPE_CHECKING:
        __class__ = property(operator.attrgetter("_kind"))

    def _by_handle(self) -> Any:
        """In a batch or on a queue it goes by value, as before, and so outlives its sender."""
        return (make, self._made_from) if context.get_spawning_popen() else self.__reduce__()

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__reduce__()

    def _open_at(self, store: Store, place: Place, name: str, factory: Any) -> None:
        self._store, self._name = store, name
        self._made_from = self._kind, store, place, name, factory
        self._starts = store.data[place.starts : place.starts + 8 * place.length].cast("q")

    def _read_all(self, starts: memoryview) -> Iterator[Any]:
        self._store.watch.unwatched = 0
        return map(self._store.read, starts, itertools.repeat(self._name))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"shmpool.share has made `{self._name or 'dataset'}` read-only, so that all processes"
            f" can use one copy, and the program tried to change it. {way_out(self._name)}"
        )


class _Sequence(StandIn, SharedList[Any]):
    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._kind(self._read_all(self._starts[index]))
        try:
            start = self._starts[operator.index(index)]
        except IndexError:
            raise IndexError(f"{self._kind.__name__} index out of range") from None
        return self._store.read(start, self._name)

    def __iter__(self) -> Iterator[Any]:
        return self._read_all(self._starts)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._kind):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def copy(self) -> Any:
        return self[:]

    def index(self, value: Any, *bounds: Any) -> int:
        start, stop, _ = slice(*bounds, *(None, None)[len(bounds) :]).indices(len(self))
        return start + operator.indexOf(self._read_all(self._starts[start:stop]), value)

    __add__, __radd__ = _on_a_copy(operator.add), _on_a_copy(operator.add, is_reflected=True)
    __mul__ = __rmul__ = _on_a_copy(operator.mul)
    __lt__, __le__, __gt__, __ge__ = map(
        _on_a_copy, (operator.lt, operator.le, operator.gt, operator.ge)
    )
    __setitem__ = __delitem__ = StandIn._refuse


class ListStandIn(_Sequence):
    _kind = list

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, map(self._store.load, self._starts)

    append = extend = insert = pop = remove = clear = sort = reverse = StandIn._refuse
    __iadd__ = __imul__ = StandIn._refuse


class TupleStandIn(_Sequence):
    _kind = tuple

    def __hash__(self) -> int:
        return hash(self.copy())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(map(self._store.load, self._starts)),)


class DictStandIn(StandIn, SharedDict[Any, Any]):
    _kind: Any = dict

    def __getitem__(self, key: Any) -> Any:
        if found := self._find(key):
            return self._store.read(loads(self._data[found:]), self._name)
        return self._missing(key)

    def get(self, key: Any, default: Any = None) -> Any:
        found = self._find(key)
        return self._store.read(loads(self._data[found:]), self._name) if found else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else self._refuse()

    def keys(self) -> Any:
        return _Keys(self)

    def values(self) -> Any:
        return _Values(self)

    def items(self) -> Any:
        return _Items(self)

    def copy(self) -> Any:
        return self._kind(*self._arguments(), self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        pairs = zip(self, map(self._store.load, self._starts), strict=True)
        return self._kind, self._arguments(), None, None, pairs

    def _open_at(self, store: Store, place: Place, name: str, factory: Any) -> None:
        super()._open_at(store, place, name, factory)
        self._data = store.data[place.keys[0] :]
        self._locate(*place.keys[1:])

    def _arguments(self) -> tuple[Any, ...]:
        return ()

    def _missing(self, key: Any) -> Any:
        raise KeyError(key)

    __or__, __ror__ = _on_a_copy(operator.or_), _on_a_copy(operator.or_, is_reflected=True)
    __setitem__ = __delitem__ = __ior__ = pop = popitem = clear = update = StandIn._refuse


class DefaultDictStandIn(DictStandIn):
    _kind = collections.defaultdict

    @property
    def default_factory(self) -> Any:
        return self._made_from[-1]

    def _arguments(self) -> tuple[Any, ...]:
        return (self.default_factory,)

    def _missing(self, key: Any) -> Any:
        """The key is not added. What the program adds to the default is noticed like any change."""
        if self.default_factory is None:
            raise KeyError(key)
        self._store.watch.note(made := self.default_factory(), self._name)
        return made


class _Keys(KeysView[Any]):
    _mapping: DictStandIn

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)


class _Values(ValuesView[Any]):
    _mapping: DictStandIn

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._read_all(self._mapping._starts)

    def __reversed__(self) -> Iterator[Any]:
        return self._mapping._read_all(self._mapping._starts[::-1])


class _Items(Items[Any, Any]):
    _mapping: DictStandIn

    def __iter__(self) -> Iterator[Any]:
        return zip(self._mapping, self._mapping.values(), strict=True)

    def __reversed__(self) -> Iterator[Any]:
        return zip(reversed(self._mapping), reversed(self._mapping.values()), strict=True)


STAND_INS: dict[type, Any] = {
    each._kind: each for each in (ListStandIn, TupleStandIn, DictStandIn, DefaultDictStandIn)
}


def make(kind: type, store: Store, place: Place, name: str, factory: Any) -> Any:
    made = object.__new__(STAND_INS[kind])
    made._open_at(store, place, name, factory)
    return made
