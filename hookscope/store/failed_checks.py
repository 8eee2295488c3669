"""What becomes of a stored run after the block-wise plan has failed a check of real work."""

from pathlib import Path
from typing import Any, TypedDict, cast

from hookscope.core.errors import HookscopeError
from hookscope.core.options import UNCHECKED
from hookscope.store.files import DamagedFile, names_in, read_json, write_json

# The first file stops the run until its user chooses a plan. It then becomes the second where the run starts anew on
# the padded plan, and the third where it goes on as it is.
IN_DOUBT, DISPROVED, OVERRULED = "in-doubt.json", "disproved.json", "overruled.json"


class Doubt(TypedDict):
    """How the check failed, and which plan that command had asked for."""

    failure: str
    plan: str


class FailedChecks:
    """The three files of one folder. They do not count while `discarded` is set, since the run is to be overwritten."""

    def __init__(self, folder: Path, discarded: bool) -> None:
        self._folder, self.discarded = folder, discarded
        self._asked, self._overrules = "auto", False

    def note(self, name: str) -> Doubt | None:
        """Read one of the files, if the folder has it."""
        if self.discarded or name not in names_in(self._folder):
            return None
        try:
            stored: Doubt | str = read_json(self._folder / name, cast(Any, Doubt | str))
        except DamagedFile:
            if name in names_in(self._folder):  # or else another part has just renamed it
                raise
            return None
        return Doubt(failure=stored, plan="auto") if isinstance(stored, str) else stored  # as 0.2.0 stored it

    @property
    def exist(self) -> bool:
        return any(map(self.note, (IN_DOUBT, DISPROVED, OVERRULED)))

    @property
    def drop_the_pieces(self) -> bool:
        """Whether the user has chosen to compute a doubtful run anew."""
        return self._asked == "padded" and bool(self.note(IN_DOUBT))

    def plan_to_take(self, asked: str) -> str:
        """Give the engine's plan for the one that the user asked for, or refuse to go on.

        After a failed check the user has to name a plan. The run then keeps to the padded one, or goes on block-wise
        without such checks for as long as that is asked for.
        """
        self._asked, doubt = asked, self.note(IN_DOUBT)
        if doubt and asked in ("auto", doubt["plan"]):
            raise self.error(doubt)
        if not doubt and asked != "auto" and self.note(OVERRULED if asked == "padded" else DISPROVED):
            raise HookscopeError(
                f"After a failed check, the run in {self._folder} went on with another plan than {asked}. Leave the "
                "plan out, or start anew with --overwrite (overwrite=True)."
            )
        self._overrules = asked == "block-wise" and bool(doubt or self.note(OVERRULED))
        return UNCHECKED if self._overrules else "padded" if self.note(DISPROVED) else asked

    def before_start(self) -> Doubt | None:
        """Carry out the user's choice, as far as it keeps the pieces. Gives the failure that the run goes on with."""
        if self.discarded or self.drop_the_pieces:
            (self._folder / OVERRULED).unlink(missing_ok=True)
        elif doubt := self.note(IN_DOUBT):
            if not self._overrules:  # another part has met it since this one chose its plan
                raise self.error(doubt)
            (self._folder / IN_DOUBT).replace(self._folder / OVERRULED)
        return self.note(OVERRULED)

    def after_start(self) -> None:
        """Lift the doubt, now that the doubtful pieces are gone."""
        if self.discarded:
            for name in IN_DOUBT, DISPROVED:
                (self._folder / name).unlink(missing_ok=True)
        elif self.drop_the_pieces:
            (self._folder / IN_DOUBT).replace(self._folder / DISPROVED)

    def record(self, failure: str) -> Doubt:
        doubt = Doubt(failure=failure, plan=self._asked)
        write_json(self._folder / IN_DOUBT, doubt)
        return doubt

    def error(self, doubt: Doubt) -> HookscopeError:
        # A command that is merely repeated, as by a scheduler, must not make the user's decision.
        how = "with --plan block-wise" if doubt["plan"] == "auto" else f"after renaming {IN_DOUBT} to {OVERRULED},"
        return HookscopeError(
            f"The run in {self._folder} has stopped, and its numbers are in doubt: on the block-wise plan "
            f"{doubt['failure']}. Nothing was deleted. Repeat its command with --plan padded (plan='padded') to "
            f"compute it anew. Or, if rounding explains that, {how} to go on as it is, which the run records. "
            "`hookscope check` helps to tell."
        )


def require_trusted(folder: Path) -> None:
    """Refuse to open a run that is in doubt."""
    checks = FailedChecks(folder, discarded=False)
    if doubt := checks.note(IN_DOUBT):
        raise checks.error(doubt)
