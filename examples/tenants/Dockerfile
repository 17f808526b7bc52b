# Build it at the top of the checkout: docker build -f examples/tenants/Dockerfile -t tenants:1.0 .
FROM python:3.13-slim
COPY . /src/aioleader
RUN pip install "/src/aioleader[fastapi,postgres]" psycopg-pool uvicorn
COPY examples/tenants/main.py .
USER 1000
