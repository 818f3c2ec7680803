"""The same few operations on Backstay and on artifactr-ai, each imported only in its own Python."""


class Backstay:
    async def open(self, file, actor):
        from backstay import Store, VersionConflict

        self.conflict, self._store = VersionConflict, Store(file)
        self._ws = self._store.workspace("bench", actor=actor)
        await self._ws.seq()

    async def create(self, text):
        await self._ws.write("text", text)

    async def edit(self, old, new):
        """Read the latest version, and change one passage of it."""
        seen = await self._ws.read("text")
        await self._ws.write("text", seen.text.replace(old, new), base=seen.version)

    async def read(self, version=None):
        return (await self._ws.read("text", version=version)).text

    async def subscribe(self):
        return self._ws.subscribe(after=await self._ws.seq())

    async def agent(self, model, name):
        """A function that runs one turn of a thread that follows the text."""
        from pydantic_ai import Agent

        from backstay import ArtifactWorkspace, Session

        agent = Agent(model, capabilities=[ArtifactWorkspace()])
        await self._ws.focus(name, ["text"])

        async def turn():
            await agent.run("Go on.", deps=await Session.start(self._ws, thread=name))

        return turn

    async def close(self):
        self._store.close()


class Artifactr:
    async def open(self, file, actor):
        from artifactr import MarkdownArtifact, UserActor, Workspaces
        from artifactr.core import VersionConflict
        from artifactr.sql import SqlStorage, create_sqlite_engine, migrate

        class Text(MarkdownArtifact):
            pass

        self.conflict, self._type = VersionConflict, Text
        self._engine = create_sqlite_engine(
            f"sqlite+aiosqlite:///{file}", connect_args={"timeout": 60}
        )
        await migrate(self._engine)
        workspaces = Workspaces(SqlStorage(self._engine), types=[Text])
        self._ws = await workspaces.open("bench", "bench", actor=UserActor(id=actor, name=actor))

    async def create(self, text):
        await self._ws.create(self._type(text=text), artifact_id="text")

    async def edit(self, old, new):
        await self._ws.commit((await self._ws.get(self._type, "text")).edit_text(old, new))

    async def read(self, version=None):
        if version is None:
            return (await self._ws.get(self._type, "text")).data.text
        return (await self._ws.revisions("text"))[version - 1].data["text"]

    async def subscribe(self):
        return self._ws.subscribe(after_seq=await self._ws.head_seq())

    async def agent(self, model, name):
        from artifactr import ArtifactWorkspace, Session
        from artifactr.core import SetFocus
        from pydantic_ai import Agent

        agent = Agent(model, capabilities=[ArtifactWorkspace([self._type])])
        thread = await self._ws.create_thread(name)
        await self._ws.commit(SetFocus(thread_id=thread.id, artifact_ids=("text",)))

        async def turn():
            await agent.run("Go on.", deps=Session.start(self._ws, thread.id, app=None))

        return turn

    async def close(self):
        await self._engine.dispose()


DRIVERS = {"backstay": Backstay, "artifactr": Artifactr}
