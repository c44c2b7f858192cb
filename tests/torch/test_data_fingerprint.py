"""The fingerprint of a map-style data set tells other data apart, and raises no false alarm."""

PROGRAM = """
import collections, random, sys
from torch.utils.data import ConcatDataset, IterableDataset, Subset, random_split
from accel._data.contents import fingerprint_of_data as of
from accel._data.fingerprint import fingerprint

fetched = []

class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)
    def __len__(self):
        return 100
    def __getitem__(self, index):
        fetched.append(index)

class Listed(list):
    __getitem__ = Holder.__getitem__

class Lazy:
    getbands = tobytes = lambda self: fetched.append("image")

class Stream(Holder, IterableDataset):
    __iter__ = None

class Broken(Holder):
    def __len__(self):
        raise OSError

def split(seed):
    generator = torch.Generator().manual_seed(seed)
    return random_split(TensorDataset(x), [50, 50], generator)[0]

def files(folder, order=range(100)):
    return [f"{folder}/{index}.png" for index in order]

x = torch.arange(300.0).view(100, 3)
order = list(range(100))
generators = lambda: (torch.get_rng_state(), numpy.random.get_state(), random.getstate())
before = fingerprint(generators())

kinds = {
    "tensor": lambda order: TensorDataset(x, x[order].bfloat16()),
    "array": lambda order: Holder(x=x.numpy()[order]),
    "indices": lambda order: Subset(Holder(), order),
    "inner set": lambda order: Subset(x[order], range(5)),
    "concatenated": lambda order: ConcatDataset([TensorDataset(x), order]),
    "nested": lambda order: Holder(inner=Holder(labels=order), odd=Broken(x=x)),
    "files": lambda order: Holder(files=files("/a", order)),
    "encodings": lambda order: Holder(encodings=collections.UserDict(ids=[[i] for i in order])),
    "records": lambda order: [{"image": Lazy(), "x": x[i]} for i in order],
    "subclass": Listed,
}
for name, make in kinds.items():
    assert of(make(order)) == of(make(order[:])) != of(make(order[::-1])), name
assert of(split(0)) == of(split(0)) != of(split(1))

for kind in (list, numpy.array, lambda names: [(Path(name), 1) for name in names]):
    assert of(Holder(files=kind(files("/a")))) == of(Holder(files=kind(files("/other/folder"))))
assert of(Holder(a=x, b=order)) == of(Holder(b=order, a=x))
extras = dict(rank=3, root="/a", generator=torch.Generator(), handle=sys.stdout, mean=torch.ones(3),
    transform=nn.Sequential(nn.Dropout()), empty=[None] * 100, begun=[x[0]] + [None] * 99,
    lists=[[]] * 100, seen={0: x}, cache=torch.empty(100), names=set(files("a")))
assert of(Holder(x=x, **extras)) == of(Holder(x=x))

for nothing in (Holder(**extras), Stream(x=x), Broken(x=x), iter(order), [], None, x[0, 0],
        x[:0], x.to_sparse(), x.to("meta"), [Lazy()]):
    assert of(nothing) is None, type(nothing)

# These would not fit in memory, or would never end, if the whole of them were read.
loop = Holder(x=x)
vars(loop).update({f"self{index}": loop for index in range(50)}, a=x)
row = [1]
row.append(row)
for large in (torch.ones(1).expand(10**9, 10**6), range(10**15), [[[0] * 999] * 999] * 999,
        [numpy.broadcast_to(1, (10**6, 10**6))], loop, [row]):
    assert 0 <= of(large) < 2**32

assert fetched == []
assert fingerprint(generators()) == before
assert not {"pandas", "datasets"} & set(sys.modules)
print(of(Holder(x=x, files=files("/a"), records=[{"b": i, "a": str(i)} for i in order])))
"""


def test_the_fingerprint_follows_the_data_alone_and_fetches_no_sample(python):
    # Every process must arrive at this number. Checkpoints hold it, so it cannot change freely.
    assert python(PROGRAM).finish().out == "1234396232\n"
