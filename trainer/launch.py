"""Put a run together, from the cheapest check to the dearest, and take it apart again."""

import logging
from contextlib import ExitStack

from config.errors import refuse
from config.schema import MODEL, Config
from reward.pool import RewardPool
from rollout.model_files import model_folder
from rollout.tokenizer import Tokenizer
from trainer.advantages import ESTIMATORS
from trainer.checks.inputs import launch_problems, model_problems, scorer_problems
from trainer.data.order import PromptOrder
from trainer.data.prompts import load_prompts
from trainer.log_dispatch import Loggers
from trainer.loop import Trainer
from trainer.run_folder import RunFolder
from trainer.sampler import Sampler
from trainer.scoring import Scorer
from trainer.source import RefilledSource, Source
from trainer.start_workers import start_workers
from trainer.validation import Validator
from workers.colocated import ColocatedWorker

log = logging.getLogger("tandem")


def launch(config: Config, worker_class: type[ColocatedWorker] = ColocatedWorker) -> None:
    refuse(launch_problems(config))
    trains = not config.trainer.val_only
    with ExitStack() as stack:
        pool = stack.enter_context(RewardPool(config.reward))
        folder = model_folder(config.model.path, f"{MODEL}.path")
        tokenizer = Tokenizer(folder, config.model)
        with_critic = trains and ESTIMATORS[config.algorithm.adv_estimator].needs_critic
        refuse(model_problems(config, folder, tokenizer, with_critic))
        training, validation = load_prompts(config, tokenizer)
        for line in (*training.summary(), *validation.summary()):
            log.info("%s", line)
        refuse(scorer_problems(config, training, validation))
        order = PromptOrder(len(training), config.data, config.trainer) if trains else None
        pool.wait_until_ready()

        run_folder = RunFolder(config)
        workers = stack.enter_context(start_workers(config, with_critic, run_folder.logs, worker_class))
        loggers = stack.enter_context(Loggers(config, run_folder))
        sampler = Sampler(config, workers, Scorer(config, pool, workers.check_alive))
        validator = Validator(config, sampler, validation, loggers)
        if order is None:
            loggers.log(0, validator.run(0))
            return
        source = (RefilledSource if config.algorithm.filter_groups.enable else Source)(config, sampler, training, order)
        Trainer(config, workers, source, validator, loggers, run_folder).fit()
