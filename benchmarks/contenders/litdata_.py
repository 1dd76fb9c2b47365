"""litData's dataset for unconverted files. It is given the list, since the store has no listing."""

import tempfile

from litdata.raw.dataset import StreamingRawDataset
from litdata.raw.indexer import FileIndexer, FileMetadata
from litdata.streaming import downloader
from torch.utils.data import DataLoader
from workloads import BATCH

from contenders.common import urls

downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no option for this.


def batches(row, root, setting):
    class Known(FileIndexer):
        def build_or_load_index(self, *args, **kwargs):
            return [FileMetadata(url, 3000) for url in urls(row, "s3://bucket")]

    with tempfile.TemporaryDirectory() as cache:
        options = {"endpoint_url": root}
        dataset = StreamingRawDataset("s3://bucket", cache, Known(), options, transform=row.work)
        yield from DataLoader(dataset, BATCH, shuffle=True, num_workers=int(setting))
