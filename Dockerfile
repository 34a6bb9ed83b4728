# vLLM's official image, for its CUDA libraries and compilers. See docs/serving.md.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# The image's own Python is 3.12, so vLLM is installed again, with EasyLens, in an environment on 3.14.
ENV UV_PYTHON_INSTALL_DIR=/opt/python VIRTUAL_ENV=/opt/easylens-venv PATH=/opt/easylens-venv/bin:$PATH
RUN uv venv --no-cache --managed-python --python 3.14 "$VIRTUAL_ENV"

COPY . /opt/easylens
ARG VLLM_VERSION
RUN uv pip install --no-cache --python "$VIRTUAL_ENV/bin/python" /opt/easylens "vllm==${VLLM_VERSION}"

ENTRYPOINT ["easylens", "serve"]
