"""Put a run together, from the cheapest check to the dearest, and take it apart again."""

from contextlib import ExitStack

from config.errors import refuse
from config.schema import MODEL, Config
from reward.pool import RewardPool
from rollout.model_files import model_folder
from rollout.tokenizer import Tokenizer
from trainer.advantages import ESTIMATORS
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.loggers import Loggers
from trainer.loop import Trainer
from trainer.preflight import launch_problems, model_problems, scorer_problems
from trainer.run_folder import RunFolder
from trainer.scoring import Scorer
from trainer.source import PlainSource, Sampler
from trainer.validation import Validator
from trainer.worker_group import start_workers
from workers.colocated import ColocatedWorker


def launch(config: Config, worker_class: type[ColocatedWorker] = ColocatedWorker) -> None:
    refuse(launch_problems(config))
    with ExitStack() as stack:
        pool = stack.enter_context(RewardPool(config.reward))
        folder = model_folder(config.model.path, f"{MODEL}.path")
        tokenizer = Tokenizer(folder, config.model)
        with_critic = ESTIMATORS[config.algorithm.adv_estimator].needs_critic
        refuse(model_problems(config, folder, tokenizer, with_critic))
        training = stack.enter_context(PromptSet(config.data, "train", tokenizer))
        validation = stack.enter_context(PromptSet(config.data, "val", tokenizer))
        refuse(scorer_problems(config, training, validation))
        order = PromptOrder(len(training), config.data, config.trainer)
        pool.wait_until_ready()

        run_folder = RunFolder(config)
        workers = stack.enter_context(start_workers(config, with_critic, run_folder.logs, worker_class))
        loggers = stack.enter_context(Loggers(config, run_folder))
        sampler = Sampler(config, workers, Scorer(config, pool, workers.check_alive), tokenizer.stop_ids)
        source = PlainSource(config, sampler, training, order)
        Trainer(config, workers, source, Validator(config, sampler, validation), loggers, run_folder).fit()
