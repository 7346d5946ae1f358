"""An environment of verifiers with a tool server, for each task or for all, and two turns."""

import verifiers.v1 as vf

__all__ = ["Counting", "TwoTurns"]


class Count(vf.State):
    value: int = 0


class Tools(vf.Toolset[vf.ToolsetConfig, Count]):
    TOOL_PREFIX = "counter"

    @vf.tool
    def add(self, amount: int) -> str:
        """Add to the counter."""
        self.state.value += amount
        return f"It is {self.state.value}."


class ReachConfig(vf.TaskConfig):
    is_shared: bool = False


class CountingConfig(vf.TasksetConfig):
    task: ReachConfig = ReachConfig()


class Reach(vf.Task[vf.TaskData, Count, ReachConfig]):
    @classmethod
    def toolsets(cls, config):
        return [] if config.is_shared else [Tools(vf.ToolsetConfig())]

    @vf.reward
    async def value(self, trace):
        return trace.state.value


class Counting(vf.Taskset[Reach, CountingConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.ToolsetConfig())] if config.task.is_shared else []

    def load(self):
        return [Reach(vf.TaskData(prompt=f"Reach {goal}.")) for goal in range(20)]


class TwoTurnsConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class TwoTurns(vf.Env[TwoTurnsConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Once more.")


if __name__ == "__main__":
    Tools.run()
