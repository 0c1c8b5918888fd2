"""An engine that runs other command lines than it is given, as a wrong image or a careless patch would."""

import json
from contextlib import contextmanager

_SCRIPT = """#!{python}
import json, os, re, sys
words = sys.argv[1:]
for only_with, pattern, replacement in json.load(open({edits!r})):
    if only_with in words:
        words = [re.sub(pattern, replacement, word) for word in words]
os.execv({python!r}, [{python!r}, *filter(None, words)])
"""


class SabotagedEngine:
    def __init__(self, python, folder):
        self.path, self._edits = folder / "bin/python", folder / "edits.json"
        self.path.parent.mkdir()
        self.path.write_text(_SCRIPT.format(python=str(python), edits=str(self._edits)))
        self.path.chmod(0o755)
        self._edits.write_text("[]")

    def edit(self, only_with, pattern, replacement):
        """For processes that start from now on, and that have the word `only_with`."""
        self._edits.write_text(json.dumps([*json.loads(self._edits.read_text()), [only_with, pattern, replacement]]))

    @contextmanager
    def edited(self, *edit):
        before = self._edits.read_text()
        self.edit(*edit)
        try:
            yield
        finally:
            self._edits.write_text(before)
