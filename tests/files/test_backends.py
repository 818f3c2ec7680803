"""pydantic-ai's own conformance suite, on our backends."""

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from backstay import ArtifactBackend, LocalBackend, StateBackend


class WithoutCommands(WorkspaceBackendSuite):
    @pytest.fixture
    def has_real_posix_shell(self):
        return False


class TestStateBackend(WithoutCommands):
    @pytest.fixture
    def backend(self):
        return StateBackend()


class TestArtifactBackend(WithoutCommands):
    @pytest.fixture
    def backend(self, store):
        return ArtifactBackend(store.workspace("launch", actor="alice"))


class TestLocalBackend(WithoutCommands):
    @pytest.fixture
    def backend(self, tmp_path):
        return LocalBackend(tmp_path)


class TestLocalBackendWithCommands(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return LocalBackend(tmp_path, commands=True)

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: LocalBackend(ref.id, commands=True)


def test_a_missing_root_is_refused(tmp_path):
    with pytest.raises(NotADirectoryError, match="nowhere"):
        LocalBackend(tmp_path / "nowhere")


async def test_the_backend_itself_stays_in_its_root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root-2").write_text("secret")
    backend = LocalBackend(tmp_path / "root")
    for operation in (backend.read_bytes, backend.stat, backend.remove, backend.make_dir):
        with pytest.raises(PermissionError):
            await operation(str(tmp_path / "root-2"))
