"""One probe for each source of events. A probe loads only once the program has imported its framework."""

# The module that the program imports, and the probe's own module and class. "sys" is always there.
PROBES = [
    ("sys", "opscope.probes.python.threads", "ThreadProbe"),
    ("sys", "opscope.probes.python.collector", "CollectorProbe"),
    ("sys", "opscope.probes.python.sampler", "SamplerProbe"),
    ("numpy", "opscope.probes.python.heap", "ArrayProbe"),
    ("sys", "opscope.probes.python.heap", "HeapProbe"),
    ("sys", "opscope.probes.python.tracer", "TracerProbe"),
    ("torch", "opscope.probes.torch.operators", "OperatorProbe"),
    ("torch", "opscope.probes.torch.structure", "StructureProbe"),
    ("torch", "opscope.probes.torch.graphs", "GraphProbe"),
    ("torch", "opscope.probes.torch.kineto", "KinetoProbe"),
    ("torch._dynamo", "opscope.probes.torch.compiling", "DynamoProbe"),
    ("torch._dynamo", "opscope.probes.torch.inductor", "InductorProbe"),
    ("torch.export._trace", "opscope.probes.torch.compiling", "ExportProbe"),
    ("torch", "opscope.probes.torch.holders", "HolderProbe"),
    ("torch", "opscope.probes.torch.thread_pool", "ThreadPoolProbe"),
    ("onnxruntime", "opscope.probes.onnxruntime.probe", "SessionProbe"),
    ("jax", "opscope.probes.jax.probe", "JitProbe"),
    ("mxnet", "opscope.probes.mxnet.probe", "EngineProbe"),
    ("mxnet", "opscope.probes.mxnet.structure", "StructureProbe"),
]
