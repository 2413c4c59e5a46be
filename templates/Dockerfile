# A template's launcher and its workers. The build context is the project's root.
# Python's and Beam's versions must agree in these three lines and in constraints.txt.
FROM python:3.11-slim
COPY --from=apache/beam_python3.11_sdk:2.78.0 /opt/apache/beam /opt/apache/beam
COPY --from=gcr.io/dataflow-templates-base/python311-template-launcher-base:latest /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /template

# Add learn for torch, and s3 or azure for those stores.
ARG EXTRAS=formats,onnx,report
# An index with torch's CPU build, which pip prefers to the plain one and its CUDA libraries.
ARG TORCH_INDEX=
COPY pyproject.toml constraints.txt README.md LICENSE source/
COPY rollbeam source/rollbeam
RUN PIP_EXTRA_INDEX_URL="${TORCH_INDEX}" pip install --no-cache-dir --constraint source/constraints.txt "./source[gcs,${EXTRAS}]"

COPY templates/own own
RUN pip install --no-cache-dir --constraint source/constraints.txt --requirement own/requirements.txt && pip check
ENV PYTHONPATH=/template/own

# Last, so that the four templates share every layer above.
ARG TEMPLATE=convert
ARG IMAGE=
COPY templates/${TEMPLATE}/main.py main.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/main.py
ENV ROLLBEAM_IMAGE=${IMAGE}

# For the workers. Dataflow starts the launcher by its own path.
ENTRYPOINT ["/opt/apache/beam/boot"]
