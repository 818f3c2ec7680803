"""A scripted reader that follows the `read` tool's own directions from page to page."""

import re

from backstay import DeepAgentDeps, create_deep_agent
from backstay.testing import Call, ScriptedModel
from tests.support.helpers import results

_DIRECTIONS = re.compile(r"\n\[[^\n]*Continue with offset=(\d+)(?:, column=(\d+))?\.\]\Z")


class Pager:
    """Script turns that read a file to its end, then answer "done"."""

    def __init__(self, path=None):
        self.path = path
        self.text = None

    def turns(self):
        return [self._turn] * 400

    def _turn(self, messages):
        if self.text is None:
            self.text = ""
            self.path = (
                self.path or re.search(r"\.backstay/[\w.-]*\w", str(results(messages)[-1]))[0]
            )
            return Call("read", file_path=self.path)
        page = results(messages)[-1]
        more = _DIRECTIONS.search(page)
        self.text += page[: more.start()] if more else page
        if not more:
            return "done"
        return Call("read", file_path=self.path, offset=int(more[1]), column=int(more[2] or 1))


async def read_whole(backend, path):
    pager = Pager(path)
    await create_deep_agent(ScriptedModel(pager.turns())).run("go", deps=DeepAgentDeps(backend))
    return pager.text
