"""What each rank does with Automodel's own loader, parallelizer and checkpointer."""

import automodel_cpu  # isort: skip  # noqa: F401

import torch
import torch.distributed as dist
import transformers
from nemo_automodel import NeMoAutoModelForCausalLM, NeMoAutoModelForImageTextToText
from nemo_automodel._transformers.registry import MODEL_ARCH_MAPPING
from nemo_automodel.components._peft.lora import PeftConfig
from nemo_automodel.components.checkpoint.checkpointing import Checkpointer
from nemo_automodel.components.checkpoint.config import CheckpointingConfig
from nemo_automodel.components.config.loader import ConfigNode
from nemo_automodel.components.distributed.config import DistributedSetup, FSDP2Config
from nemo_automodel.components.distributed.mesh import ParallelismSizes
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.recipes.base_recipe import BaseRecipe
from torch.distributed.fsdp import MixedPrecisionPolicy

import reloom
from judges.tensors import read_config
from reloom.distributed import LiveModel


def has_own_model(folder):
    """Otherwise Automodel trains transformers' model."""
    return read_config(folder)["architectures"][0] in MODEL_ARCH_MAPPING


class Run:
    """A model as a recipe builds it: on the meta device, then wrapped, sharded and filled."""

    def __init__(self, folder, ep=1, recompute=False, dtype=torch.float32, compute=None, peft=None):
        torch.set_num_threads(1)
        policy = MixedPrecisionPolicy(compute or dtype, torch.float32, cast_forward_inputs=False)
        setup = DistributedSetup.build(
            FSDP2Config(mp_policy=policy),
            ParallelismSizes(ep_size=ep),
            activation_checkpointing=recompute,
        )
        attention = "flex" if read_config(folder)["model_type"] == "gpt_oss" else "sdpa"
        self.folder, self.peft, self.moe_mesh = folder, peft, setup.mesh_context.moe_mesh
        multimodal = "text_config" in read_config(folder)
        loader = NeMoAutoModelForImageTextToText if multimodal else NeMoAutoModelForCausalLM
        self.model = loader.from_pretrained(
            str(folder),
            distributed_setup=setup,
            torch_dtype=dtype,
            **({"backend": BackendConfig(attn=attention)} if has_own_model(folder) else {}),
            peft_config=peft,
        )
        homes = [kind.__module__ for kind in type(self.model).__mro__]
        own = [home for home in homes if ".components.models." in home and ".common." not in home]
        assert bool(own) == has_own_model(folder), homes
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=2e-3)

    def train(self, steps):
        generator = torch.Generator().manual_seed(dist.get_rank())
        ids, losses = torch.randint(100, (2, 16), generator=generator), []
        self.model.train()
        for _ in range(steps):
            self.optimizer.zero_grad()
            logits = self.model(ids).logits[:, :-1].float()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    @torch.no_grad()
    def logits(self, ids):
        output = self.model.eval()(ids)
        return getattr(output, "logits", output)

    def checkpointer(self, root, **options):
        config = CheckpointingConfig(
            checkpoint_dir=str(root),
            model_repo_id=str(self.folder),
            is_peft=self.peft is not None,
            **options,
        )
        return Checkpointer(config, dist.get_rank(), 0, 0, self.moe_mesh)

    def save(self, root, step, **options):
        """Writes the step's folder and LATEST, through the code that all recipes share."""
        recipe = BaseRecipe()
        recipe.model, recipe.optimizer, recipe.peft_config = self.model, self.optimizer, self.peft
        recipe.cfg, recipe.checkpointer = ConfigNode({}), self.checkpointer(root, **options)
        if (self.folder / "tokenizer.json").exists():
            recipe.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        recipe.save_checkpoint(0, step, 0.0)

    @torch.no_grad()
    def erase(self):
        for parameter in self.model.parameters():
            parameter.fill_(torch.nan)

    def placements(self):
        name = "experts.gate_and_up_projs"
        experts = next(value for key, value in self.model.named_parameters() if key.endswith(name))
        return dict(zip(experts.device_mesh.mesh_dim_names, experts.placements, strict=True))

    def wrapped(self):
        """The names of the modules that are recomputed."""
        suffix = "._checkpoint_wrapped_module"
        names = (name for name, _ in self.model.named_modules() if name.endswith(suffix))
        return [name.removesuffix(suffix) for name in names]


def train_and_export(rank, ids, out, steps, **options):
    run = Run(**options)
    live = LiveModel(run.model)
    run.save(out / "run", 0)
    losses = run.train(steps)
    run.save(out / "run", steps, save_consolidated="every")
    run.save(out / "dcp", steps, model_save_format="torch_save")
    logits = run.logits(ids)
    live.save(out / "live", fsync=False)
    return {
        "wrapped": run.wrapped(),
        "placements": run.placements(),
        "losses": losses,
        "logits": logits,
        "fingerprint": live.fingerprint(),
        "report": live.verify(out / "run"),
        "stale": live.verify(out / "run/epoch_0_step_0"),
    }


def save(rank, out, **options):
    Run(**options).save(out, 0)


def resume(rank, ids, step, **options):
    run = Run(**options)
    run.erase()
    run.checkpointer(step.parent).load_model(run.model, str(step / "model"))
    return run.logits(ids)


@torch.no_grad()
def with_final_norm_raised(rank, ids, **options):
    """The logits as they are, and with 1 added to the last norm."""
    run = Run(**options)
    plain = run.logits(ids)
    run = Run(**options)
    run.model.model.norm.weight.add_(1)
    return plain, run.logits(ids)


def load_live(rank, ids, source, **options):
    run = Run(**options)
    run.erase()
    LiveModel(run.model).load(source)
    return {"placements": run.placements(), "logits": run.logits(ids)}


def exchange(rank, folder, other, out, has_experts):
    """Loads `folder` and saves it, then takes `other` by each of Reloom's two ways."""
    run = Run(folder, ep=2 if has_experts and has_own_model(folder) else 1)
    live = LiveModel(run.model)
    seen = {"loaded": live.fingerprint()}
    run.save(out / "run", 0)
    live.load(other)
    run.save(out / "filled", 0)
    run.checkpointer(out).load_model(run.model, str(out / "step/model"))
    return seen | {"resumed": live.fingerprint()}


def check(rank, out, steps, **options):
    run = Run(**options)
    run.train(steps)
    run.save(out, steps, save_consolidated="every")
    live = LiveModel(run.model)
    return [live.verify(path) for path in (out, out / "LATEST/model/consolidated")]


def train_adapter(rank, out, **options):
    run = Run(peft=PeftConfig(target_modules=["*q_proj"]), **options)
    run.train(1)
    run.save(out / "run", 1)
    try:
        LiveModel(run.model).save(out / "live")
    except reloom.Error as error:
        return str(error)


def save_adapter(rank, ids, out, peft, saves, **options):
    """Trains one, saves it as each of `saves` asks, and gives the logits before and after."""
    run = Run(peft=PeftConfig(dim=4, alpha=12, **peft), **options)
    # It leaves DoRA's magnitudes unset in a model that it builds on the meta device.
    for module in run.model.modules():
        if hasattr(module, "lora_magnitude"):
            module.lora_magnitude.data.copy_(module.weight.data.square().sum(1).sqrt())
    before = run.logits(ids)
    run.train(4)
    for name, settings in saves.items():
        run.save(out / name, 4, **settings)
    return before, run.logits(ids)
