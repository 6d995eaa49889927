"""What a job that wants to resume is told when there is no step to give it.

NotFound means that it may start from nothing. Wherever that could throw away training, the error is CannotResume.
"""

import re
from collections.abc import Iterator

from ckptfs.catalog import file_names
from ckptfs.catalog.latest import Choice
from ckptfs.catalog.nodes import Contents
from ckptfs.catalog.scanning import TRAINER_ARGUMENTS, Scan, all_models
from ckptfs.catalog.step import Step
from ckptfs.catalog.timeline import Timeline
from ckptfs.errors import CannotResume, CkptfsError, NotFound
from ckptfs.store.log.entries import File, Path

SERVING = "serving"  # the model below a model that holds its exports

_NO_CHECKPOINT = re.compile(
    r"""(?ix)
      .*\.(json|ya?ml|toml|ini|cfg|conf|gin|txt|py|pyc|ipynb|sh|sbatch|slurm|jinja|tiktoken|diff|patch)
    | .*(tokenizer|vocab|spiece|sentencepiece|config|hparams|args).* | \..* | latest | checkpoint | last_checkpoint
    """
)
_NO_CHECKPOINT_INSIDE = re.compile(r"\..*|__pycache__|wandb|mlruns|logs?|tb|tensorboard")


def step_to_resume(timeline: Timeline, choice: Choice) -> Step:
    if choice.diverged:
        raise _diverged(timeline, choice.diverged, choice.step)
    if choice.step:
        return choice.step
    raise no_usable_step(timeline, choice)


def no_usable_step(timeline: Timeline, choice: Choice) -> CkptfsError:
    model, contents = timeline.model, timeline.reader.contents
    if not choice.passed_over:
        return NotFound(f"the model {model!r} has no numbered step")
    last = max(choice.passed_over, key=lambda each: (each.counters, each.written_ns))
    step, obstacle = timeline.step(last), choice.passed_over[last]
    why = one_line(obstacle.reason.removeprefix("is incomplete: "))
    problem = f"the model {model!r} has no complete step: in {last.name!r}, {why}"
    if overwritten := [name for name, file in step.files.items() if file.last_whole]:
        line = contents.command("restore", "/".join(("runs", *step.path_of(overwritten[0]))))
        return CannotResume(f"{problem}. To bring back the last whole version: {line}")
    unread = [each for each in step.grouping.checkpoints if not each.format and "not a whole" in each.incomplete]
    is_unread = any(step.files[name].content.size > 1024 for each in unread for name in each.files)
    # Nothing tells whether an external `last.pt` has replaced a whole one.
    may_have_replaced = any(file.rewrites or (file.content.key and not last.counters) for file in step.files.values())
    if len(choice.passed_over) == 1 and obstacle.kind == "incomplete" and not (is_unread or may_have_replaced):
        return NotFound(problem)
    cure = f"See {contents.command('explain', model)}; to start from nothing: {contents.command('rm', model)}"
    return CannotResume(f"{problem}. {cure}")


def check_for_other_saves(contents: Contents, model: str, scan: Scan) -> None:
    """For a directory with no step: raise CannotResume if something in it may be a checkpoint all the same."""
    if below := [name for name, _ in all_models(scan, model) if SERVING not in name.split("/")[model.count("/") + 1 :]]:
        listed = ", ".join(map(repr, below[:3])) + ", ..." * (len(below) > 3)
        raise CannotResume(f"{model!r} has no step to resume from: name a model below it, such as {listed}")
    if unread := next(unjudged_files(scan), None):
        line = contents.command("config", f"steps.{model}", "NAME-{step}.SUFFIX")
        raise CannotResume(
            f"{model!r} has no step that ckptfs knows, and {'/'.join(unread)!r} may be a checkpoint. Move it away, or "
            f"if it is one, give the pattern of such names: {line}"
        )


def unjudged_files(scan: Scan, path: Path = ()) -> Iterator[Path]:
    """The files in and below a directory that belong to no step or model, and are not plainly something else."""
    owned = {name for listing in scan.steps.values() for name, _ in listing.entries + listing.shared}
    for name, entry in sorted(scan.directory.children.items()):
        if name in owned or name in scan.temporary or name == TRAINER_ARGUMENTS:
            continue
        if name in scan.below:
            if not scan.below[name].holds_checkpoint and not _NO_CHECKPOINT_INSIDE.fullmatch(name):
                yield from unjudged_files(scan.below[name], (*path, name))
        elif isinstance(entry, File) and entry.content.size and not _is_no_checkpoint(name):
            yield (*path, name)


def _is_no_checkpoint(name: str) -> bool:
    return file_names.is_by_product(name) or bool(_NO_CHECKPOINT.fullmatch(name))


def _diverged(timeline: Timeline, step: Step, sound: Step | None) -> CannotResume:
    obstacle, command = timeline.obstacle(step.listing), timeline.reader.contents.command
    assert obstacle
    if sound:
        cure = f"To go back to step {sound.name}: {command('rewind', f'{sound.model}/{sound.name}')}"
    else:
        cure = f"No step is sound. {command('log', step.model)} lists the earlier versions that can be restored"
    return CannotResume(f"{one_line(f'{step.model}/{step.name} {obstacle.reason}')}. {cure}")


def one_line(text: str) -> str:
    """File and tensor names may hold control characters."""
    return repr(text)[1:-1]
