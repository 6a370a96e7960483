"""Transforms in order: settled once against the data, then run on any span of any episode."""

import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seqloader.catalog.episodes import Episodes
from seqloader.episode import Episode
from seqloader.errors import DataError, SeqLoaderError, UsageError, WorkerError
from seqloader.fields import SECTIONS, Field, Steps, is_image, under
from seqloader.transforms.base import Transform, Visit
from seqloader.transforms.function import Function, StepsFunction

_SAMPLE_ROWS = 2
_SAMPLE_TRIES = 100


@dataclass(frozen=True)
class Pipeline:
    transforms: tuple[Transform, ...] = ()
    augment: bool = True
    frame_stack: int = 1

    @cached_property
    def reach(self) -> tuple[int, int]:
        reaches = [transform.reach for transform in self.transforms]
        return sum(before for before, _ in reaches), sum(after for _, after in reaches)

    @cached_property
    def built_in(self) -> bool:
        """Whether the fields that come out are known to depend only on those that go in."""
        return all(map(_is_built_in, self.transforms))

    def reads(self, names: Iterable[str]) -> list[str]:
        """Those of the stored fields `names` that bear on the result."""
        return [name for name in names if not any(it.ignores(name) for it in self.transforms[:1])]

    def __call__(self, steps: Steps, episode: Episode, start: int, seed: int) -> Steps:
        entry = episode.entry
        about = episode.id, entry.length, entry.terminated, entry.info, start
        for number, transform in enumerate(self.transforms):
            visit = Visit(*about, seed + number, self.augment, self.frame_stack)
            try:
                if self.built_in or _is_built_in(transform):
                    steps = transform(steps, visit)
                else:
                    steps = _checked(len(next(iter(steps.values()))), transform(steps, visit))
            except MemoryError:
                raise  # a fresh worker may manage
            except UsageError as error:
                raise UsageError(f"{transform!r} refuses {episode.id}: {error}") from error
            except Exception as error:
                raise WorkerError(
                    f"The transform {transform!r} raised on {episode.id}, from step {start}. "
                    f"Mend it, or filter that episode out.\n{traceback.format_exc()}"
                ) from error
        return steps


def prepare(
    transforms: Iterable[Transform | StepsFunction],
    episodes: Episodes,
    augment: bool,
    frame_stack: int,
) -> Pipeline:
    """Let each transform look at the data as those before it leave it."""
    pipeline = Pipeline((), augment, frame_stack)
    for transform in sorted(map(_as_transform, transforms), key=lambda it: it.last):
        prepared = transform.prepare(Transformed(episodes.basis, pipeline))
        pipeline = replace(pipeline, transforms=(*pipeline.transforms, prepared))
    return pipeline


@dataclass(frozen=True)
class Transformed:
    """Episodes as a pipeline leaves them, without augmentation."""

    episodes: Episodes
    pipeline: Pipeline

    @cached_property
    def fields(self) -> dict[str, Field]:
        return self._fields_of(range(len(self.episodes)))

    @property
    def frame_stack(self) -> int:
        return self.pipeline.frame_stack

    def common_fields(self) -> dict[str, Field]:
        """The fields that come out, which must be the same for all episodes."""
        kinds: dict[object, list[int]] = {}
        keys: dict[int, object] = {}
        for number, episode in enumerate(self.episodes):
            if id(episode.fields) not in keys:
                described = sorted((name, str(field)) for name, field in episode.fields.items())
                keys[id(episode.fields)] = tuple(described)
            kinds.setdefault(keys[id(episode.fields)], []).append(number)
        first, *others = kinds.values()
        fields = self._fields_of(first)
        for numbers in others:
            pair = self.episodes[first[0]].id, self.episodes[numbers[0]].id
            check_same_fields(fields, self._fields_of(numbers), *pair)
        return fields

    def each(self, names: Collection[str], label: str) -> Iterator[Steps]:
        stored = self.episodes.fields
        read = self.pipeline.reads(stored)
        if self.pipeline.transforms:
            wants_images = any(is_image(name, self.fields[name].shape) for name in names)
            read = [it for it in read if wants_images or not is_image(it, stored[it].shape)]
        else:
            read = [name for name in read if under(name, *names)]
        for episode, steps in self.episodes.each(read, label=label):
            steps = self.run(self._blanks(episode, episode.length) | steps, episode)
            yield {name: steps[name] for name in names}

    def run(self, steps: Steps, episode: Episode) -> Steps:
        return replace(self.pipeline, augment=False)(dict(steps), episode, 0, 0)

    def _blanks(self, episode: Episode, rows: int) -> Steps:
        fields = episode.fields
        return {name: fields[name].blank(rows) for name in self.pipeline.reads(fields)}

    def sample(self, numbers: Iterable[int]) -> tuple[Steps, Episode]:
        """The first steps of one of these episodes. Built-in transforms make do with zeros."""
        built_in = self.pipeline.built_in
        failure = None
        for _, number in zip(range(_SAMPLE_TRIES), numbers, strict=False):
            episode = self.episodes[number]
            blanks = self._blanks(episode, min(_SAMPLE_ROWS, episode.length))
            try:
                steps = blanks if built_in else self.episodes.read(number, blanks, 0, _SAMPLE_ROWS)
            except DataError as error:
                failure = failure or error
            else:
                return steps, episode
        raise SeqLoaderError(f"No episode can be read to try the transforms on. {failure}")

    def _fields_of(self, numbers: Iterable[int]) -> dict[str, Field]:
        return {name: Field.of(it) for name, it in self.run(*self.sample(numbers)).items()}


def check_same_fields(
    fields: Mapping[str, Field], others: Mapping[str, Field], name: str, other_name: str
) -> None:
    for key in (*fields, *others):
        ours, theirs = fields.get(key), others.get(key)
        if ours == theirs:
            continue
        if ours and theirs and is_image(key, ours.shape) and ours.shape != theirs.shape:
            remedy = "Pass transforms=[Resize(height, width), ...]"
        else:
            remedy = "Pass transforms=[Select(...), ...] with the fields that all share"
        raise UsageError(
            f"Episodes differ in {key}: it is {ours or 'missing'} in {name}, and "
            f"{theirs or 'missing'} in {other_name}. {remedy}, or filter the episodes."
        )


def _is_built_in(transform: Transform) -> bool:
    module = type(transform).__module__
    return module.startswith("seqloader.") and module != Function.__module__


def _checked(rows: int, result: object) -> Steps:
    """What a user's transform returned. Another number of rows would shift the steps."""
    if not isinstance(result, Mapping):
        raise TypeError(f"it returned {type(result).__name__}; return the dict of arrays")
    steps = {}
    for name, values in result.items():
        column = np.asarray(values)
        if column.shape[:1] != (rows,) or column.dtype.kind not in "biuf":
            found = f"{column.dtype}{list(column.shape)}"
            raise ValueError(
                f"it made {name} {found}; return numbers, a row for each of {rows} steps"
            )
        steps[name if under(name, *SECTIONS) else f"extras/{name}"] = column
    return steps


def _as_transform(item: Transform | StepsFunction) -> Transform:
    if isinstance(item, type) or not callable(item):
        raise UsageError(
            f"{item!r} is not a transform. Pass an instance, such as RandomFlips(), "
            "or a function from a dict of arrays to a dict of arrays."
        )
    return item if isinstance(item, Transform) else Function(item)
