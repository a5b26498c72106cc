"""Lets vLLM's CPU build answer under expert and pipeline parallelism. Loading is left as it is."""


def allow_on_cpu():
    """A vLLM plug-in."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    apply = CPUUnquantizedExperts.apply
    gather = GPUModelRunner.sync_and_gather_intermediate_tensors

    def apply_own_experts(self, **arguments):
        """The kernel takes every expert for its own, and crashes."""
        if arguments["expert_map"] is not None:
            own = arguments["expert_map"][arguments["topk_ids"].long()]
            arguments["topk_weights"] = arguments["topk_weights"] * (own >= 0)
            arguments["topk_ids"] = own.clamp(min=0).to(arguments["topk_ids"].dtype)
        return apply(self, **arguments)

    def gather_into_new_buffers(self, *arguments, **options):
        """A warm-up would make them, and an eager server on the CPU has none."""
        if self.intermediate_tensors is None:
            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                batch_size=self.max_num_tokens, dtype=self.model_config.dtype, device=self.device
            )
        return gather(self, *arguments, **options)

    CPUUnquantizedExperts.apply = apply_own_experts
    GPUModelRunner.sync_and_gather_intermediate_tensors = gather_into_new_buffers
