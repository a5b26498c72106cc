"""A NeMo-RL policy worker that refits vLLM through Reloom. See docs/trainers.md.

Import this module in the driver, and pass
`worker_extension_cls_fqn="nemo_rl_reloom.ReloomPolicyWorker"` to Policy.
"""

import ray
from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY
from nemo_rl.distributed.virtual_cluster import PY_EXECUTABLES
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl

from reloom.distributed import LiveModel

ACTOR_ENVIRONMENT_REGISTRY["nemo_rl_reloom.ReloomPolicyWorker"] = PY_EXECUTABLES.MCORE


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class ReloomPolicyWorker(MegatronPolicyWorkerImpl):
    # "out-in" for the versions whose vLLM worker transposes GPT-OSS's down_proj on arrival.
    down_proj = None
    live_model = None

    def _iter_params_with_optional_kv_scales(self, kv_scales=None, conversion_tasks=None):
        if kv_scales or conversion_tasks is not None or getattr(self, "draft_model", None):
            raise NotImplementedError(
                "FP8 KV scales, nccl_reshard and draft models need NeMo-RL's own export"
            )
        if self.live_model is None:  # It keeps its plan between steps.
            self.live_model = LiveModel(self.model, self.cfg["model_name"])
        return self.live_model.tensors("vllm", down_proj=self.down_proj, dst=None)
