"""How each step was last described, so that a dry run can say what has changed since."""

import json
from dataclasses import dataclass
from pathlib import Path

from edgemake.engine import disk
from edgemake.engine.digests import digest_text
from edgemake.engine.keys import Description
from edgemake.engine.step import Step


@dataclass(frozen=True)
class History:
    """A step is known by its subject, its stage and its label."""

    folder: Path
    subject: str

    def _path(self, step: Step) -> Path:
        return self.folder / digest_text(f"{self.subject}\0{step.stage.name}\0{step.label}")

    def last(self, step: Step) -> Description | None:
        try:
            found = json.loads(disk.read_note(self._path(step)))
        except ValueError:
            return None
        return found if isinstance(found, dict) else None

    def note(self, step: Step, description: Description) -> None:
        path, text = self._path(step), json.dumps(description)
        if disk.read_note(path) != text:
            disk.write_note(path, text)
