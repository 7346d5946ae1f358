# This image has not been built or run by the project.
#   docker build -t tandem . && docker run --gpus all --shm-size=16g -v "$PWD:/job" tandem tandem doctor
FROM python:3.12-bookworm

# torch's wheels bring the CUDA 13 libraries, and this base has the C compiler and Python.h that Triton needs.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY . /opt/tandem
RUN pip install --no-cache-dir -c /opt/tandem/constraints.txt '/opt/tandem[vllm]'
WORKDIR /job
