"""`python -m paperlib.sizes` rewrites the shipped table of parameter and multiply-add counts."""

from paperlib.jobs.sizes import SIZES_PATH, recount_model_sizes

if __name__ == "__main__":
    SIZES_PATH.write_text(recount_model_sizes())
