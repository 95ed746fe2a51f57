"""All that a step's programs follow from."""

import dataclasses

from jaxdist.compression.plan import compression_plan
from jaxdist.compression.reduction import Reduction
from jaxdist.optim.diloco import DiLoCo
from jaxdist.optim.on_update import OnUpdate, every_step
from jaxdist.optim.scheduled import Scheduled
from jaxdist.optim.sync import Rule
from jaxdist.training.compiler import Compiler
from jaxdist.training.config import DistributedConfig
from jaxdist.training.engine import Engine, EveryStep
from jaxdist.training.objective import Objective
from jaxdist.training.overlap import overlap_pays
from jaxdist.training.params import TrainingParams
from jaxdist.training.rounds import Rounds
from jaxdist.training.sequential import ROOT_OF_DEPTH
from jaxdist.training.step import Step
from jaxdist.trees import PyTree
from jaxdist.tuning.plan import Plan


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """`like` has the shapes of the parameters and of the model's state."""

    objective: Objective
    optimizer: Scheduled
    config: DistributedConfig
    training: TrainingParams
    like: tuple[PyTree, PyTree]

    def planned(self, plan: Plan) -> "Blueprint":
        """With the tuners' choices in the place of the settings'."""
        objective, config = self.objective, self.config
        if plan.strategy:
            config = config.replace(sync_strategy=plan.strategy, pipeline_depth=2)
        if layout := plan.layout:
            objective = dataclasses.replace(
                objective,
                micro_batches=layout.micro_batches,
                checkpoints=ROOT_OF_DEPTH if layout.recompute else None,
            )
            shard = config.shard_optimizer_state or layout.shard_optimizer_state
            config = config.replace(shard_optimizer_state=shard)
        return dataclasses.replace(self, objective=objective, config=config)

    def engine(self, compiler: Compiler) -> Engine:
        """The programs, which compile when they first run."""
        config, training, optimizer = self.config, self.training, self.optimizer
        reduction = config.reduction(training.seed)
        sync = every_step(
            Rule(optimizer.init, optimizer.observe, optimizer.update, optimizer.unscheduled()),
            Reduction() if config.apart else reduction,
        )
        step = Step(self.objective, sync, training.seed, training.ema_decay, config.apart)
        if not config.apart:
            payload = compression_plan(self.like[0], config.compressor).bytes
            # A memory plan rests on XLA's analysis of one whole program. On the update, parts would
            # hand on the optimizer's whole state, which costs more than the overlap gains.
            whole = config.memory or isinstance(sync, OnUpdate)
            overlap = not whole and overlap_pays(compiler.mesh, payload)
            shard = config.shard_optimizer_state
            return EveryStep(step, compiler, self.like, shard=shard, overlap=overlap)
        diloco = config.local_steps or DiLoCo(every=1, gain=True)
        return Rounds(step, compiler, self.like, diloco, reduction, config.async_param_updates)
