"""Lets vLLM's CPU router score with a sigmoid where a model has no groups of experts."""


def route_as_one_group():
    """A vLLM plug-in. Its CPU router has a sigmoid only among groups, and one group is the same."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    compute = CPURouter._compute_routing

    def grouped(router, *arguments, **options):
        if router.scoring_func == "sigmoid" and not router.use_grouped_topk:
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1
        return compute(router, *arguments, **options)

    CPURouter._compute_routing = grouped
