"""Which agent ``explore`` runs when it is given none."""

from repulsive.agents.planner import Agent
from repulsive.agents.protocol import AgentProtocol, Task
from repulsive.agents.qlearning import QLearning
from repulsive.agents.states import GridStates

# With more numbers than this, the planner's grid is too coarse for fine control.
_MOST_ON_A_GRID = 2


def default_agent(task: Task) -> AgentProtocol:
    """The planner where it fits, since it needs far fewer steps. Q-learning everywhere else."""
    try:
        planner = Agent.for_space(task.observations)
        planner.check_size(task)
    except ValueError:
        return QLearning()
    states = planner.world.states
    is_coarse = isinstance(states, GridStates) and len(states.low) > _MOST_ON_A_GRID
    return QLearning() if is_coarse else planner
