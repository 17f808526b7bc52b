"""Lease writes on bare aiohttp, of the same shape as aioleader's, with no safety at all."""

import json
import ssl
from datetime import UTC, datetime
from pathlib import Path

import aiohttp


class Api:
    def __init__(self, kubeconfig):
        config = json.loads(Path(kubeconfig).read_text())
        cluster = config["clusters"][0]["cluster"]
        namespace = config["contexts"][0]["context"]["namespace"]
        tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self.url = f"{cluster['server']}/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=16),
            headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
            timeout=aiohttp.ClientTimeout(),
        )

    async def get(self, name):
        async with self.session.get(f"{self.url}/{name}") as reply:
            return await reply.json()

    async def put(self, metadata, holder):
        """Write `holder`, or a release for "", and return the new metadata."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        claim = {"v": 1, "term": "0123456789abcdef-1", "write": 1, "duration": 15, "holder": holder}
        metadata.pop("managedFields", None)
        metadata["annotations"] = {"aioleader/term": json.dumps(claim)} if holder else {}
        spec = {"holderIdentity": holder, "leaseDurationSeconds": 15 if holder else 1}
        body = {"metadata": metadata, "spec": {**spec, "acquireTime": now, "renewTime": now}}
        url = f"{self.url}/{metadata['name']}"
        async with self.session.put(url, json=body, raise_for_status=True) as reply:
            return (await reply.json())["metadata"]
