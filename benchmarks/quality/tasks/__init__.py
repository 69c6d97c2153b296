"""The tasks, cheapest first. Each imports its data set's packages only when it is loaded."""

from benchmarks.quality.tasks import distilgpt2, embedding, image, language, muon

TASKS = [
    image.TASK,
    embedding.TASK,
    muon.SMALL_BATCHES,
    muon.VARIANTS,
    language.SMALL,
    language.LARGE,
    distilgpt2.TASK,
]
