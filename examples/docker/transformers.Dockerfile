# transformers with dgjit's plugin and a cache for one model. Build in a folder that has the wheel from scripts/build-wheel, and
# the model's JSON files in model/. No GPU is needed:
#
#   docker build -f transformers.Dockerfile .
FROM python:3.12

COPY dgjit-*.whl /tmp/
RUN pip install /tmp/dgjit-*.whl torch==2.11.0 transformers==5.17.0 accelerate && rm /tmp/dgjit-*.whl

ARG MAX_TOKENS=8192
COPY model/*.json /tmp/model/
RUN DG_JIT_CACHE_DIR=/opt/dgjit-cache dgjit warmup --device h100 --model /tmp/model \
    --max-tokens "$MAX_TOKENS"

# A kernel that the baked cache lacks is compiled at start-up, into the first folder.
ENV DG_JIT_CACHE_DIR=/tmp/dgjit-cache:/opt/dgjit-cache
