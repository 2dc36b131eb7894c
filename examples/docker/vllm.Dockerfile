# vLLM with dgjit's plugin and a cache for one model. Build in a folder that has the wheel from scripts/build-wheel, and
# the model's JSON files in model/. No GPU is needed:
#
#   docker build -f vllm.Dockerfile --build-arg TP=8 .
FROM vllm/vllm-openai:v0.36.0

COPY dgjit-*.whl /tmp/
RUN python3 -m pip install --no-deps /tmp/dgjit-*.whl && rm /tmp/dgjit-*.whl

ARG TP=1 EP=1 MAX_TOKENS=8192
COPY model/*.json /tmp/model/
RUN DG_JIT_CACHE_DIR=/opt/dgjit-cache dgjit warmup --device h100 --model /tmp/model \
    --tp "$TP" --ep "$EP" --max-tokens "$MAX_TOKENS"

# A kernel that the baked cache lacks is compiled at start-up, into the first folder.
ENV DG_JIT_CACHE_DIR=/tmp/dgjit-cache:/opt/dgjit-cache
ENTRYPOINT ["vllm", "serve", "--quantization", "dgjit"]
