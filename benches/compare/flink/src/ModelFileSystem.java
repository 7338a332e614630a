import java.io.File;
import java.io.FileNotFoundException;
import java.io.FileOutputStream;
import java.io.IOException;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.apache.flink.core.fs.*;
import org.apache.flink.core.fs.local.LocalDataInputStream;
import org.apache.flink.core.fs.local.LocalFileStatus;
import org.apache.flink.core.fs.local.LocalFileSystem;

/**
 * The {@code model://} scheme: a local directory that behaves as a storage profile.
 * tidelog has the same model in {@code src/bin/tidelog/bench/storage.rs}: change both or neither.
 */
public final class ModelFileSystem extends LocalFileSystem {
    enum Profile {
        DISK(0, 0, 0),
        S3(30, 25, 90),
        EXPRESS(6.5, 2.5, 100);

        final double putMs, getMs, mibPerSecond;

        Profile(double putMs, double getMs, double mibPerSecond) {
            this.putMs = putMs;
            this.getMs = getMs;
            this.mibPerSecond = mibPerSecond;
        }
    }

    static volatile Profile profile = Profile.DISK;
    static final AtomicLong puts = new AtomicLong(), bytesPut = new AtomicLong();

    /** Time to first byte: log-normal around the median; one request in a hundred is five times slower. */
    private static long requestNanos(double medianMs) {
        ThreadLocalRandom random = ThreadLocalRandom.current();
        double straggle = random.nextInt(100) == 0 ? 5 : 1;
        return (long) (medianMs * Math.exp(0.3 * random.nextGaussian()) * straggle * 1e6);
    }

    private static long transferNanos(long bytes) {
        return profile == Profile.DISK ? 0 : (long) (bytes / (profile.mibPerSecond * (1 << 20)) * 1e9);
    }

    private static void pause(long nanos) {
        for (long end = System.nanoTime() + nanos; nanos > 0; nanos = end - System.nanoTime()) {
            if (Thread.currentThread().isInterrupted()) return;
            LockSupport.parkNanos(nanos);
        }
    }

    @Override
    public URI getUri() {
        return URI.create("model:///");
    }

    @Override
    public FileStatus getFileStatus(Path path) throws IOException {
        File file = pathToFile(path);
        if (!file.exists()) throw new FileNotFoundException(path.toString());
        return new LocalFileStatus(file, this);
    }

    /** As on S3 through Flink's Presto plugin: the metadata file is one plain PUT. */
    @Override
    public org.apache.flink.core.fs.local.LocalRecoverableWriter createRecoverableWriter() {
        throw new UnsupportedOperationException();
    }

    @Override
    public FSDataInputStream open(Path path, int bufferSize) throws IOException {
        return open(path);
    }

    @Override
    public FSDataInputStream open(Path path) throws IOException {
        return new LocalDataInputStream(pathToFile(path)) {
            private long transferDebtNanos, nextOffset = -1;

            /** A read that does not continue the previous one is a new ranged GET. */
            private void chargeRead(long offset, int byteCount) {
                if (offset != nextOffset) {
                    pause(requestNanos(profile.getMs));
                }
                nextOffset = offset + Math.max(byteCount, 0);
                transferDebtNanos += transferNanos(Math.max(byteCount, 0));
                if (transferDebtNanos > 5_000_000) {
                    pause(transferDebtNanos);
                    transferDebtNanos = 0;
                }
            }

            @Override
            public int read(byte[] buffer, int offset, int length) throws IOException {
                long position = getPos();
                int byteCount = super.read(buffer, offset, length);
                chargeRead(position, byteCount);
                return byteCount;
            }

            @Override
            public int read() throws IOException {
                int value = super.read();
                if (nextOffset >= 0) nextOffset++;
                return value;
            }

            @Override
            public int read(ByteBuffer buffer) throws IOException {
                long position = getPos();
                int byteCount = super.read(buffer);
                chargeRead(position, byteCount);
                return byteCount;
            }

            @Override
            public int read(long position, ByteBuffer buffer) throws IOException {
                int byteCount = super.read(position, buffer);
                chargeRead(position, byteCount);
                return byteCount;
            }

            @Override
            public int read(byte[] buffer) throws IOException {
                return read(buffer, 0, buffer.length);
            }
        };
    }

    @Override
    public FSDataOutputStream create(Path path, WriteMode mode) throws IOException {
        File file = pathToFile(path);
        Files.createDirectories(file.getParentFile().toPath());
        FileOutputStream out = new FileOutputStream(file);
        return new FSDataOutputStream() {
            private long written;
            private boolean closed;

            @Override public long getPos() { return written; }
            @Override public void flush() {}
            @Override public void sync() {}
            @Override public void write(int b) throws IOException { out.write(b); written++; }
            @Override public void write(byte[] b, int at, int n) throws IOException { out.write(b, at, n); written += n; }

            @Override
            public void close() throws IOException {
                if (closed) return;
                closed = true;
                if (profile == Profile.DISK) {
                    out.getFD().sync();
                    try (FileChannel directory = FileChannel.open(file.getParentFile().toPath())) {
                        directory.force(true);
                    }
                }
                out.close();
                pause(requestNanos(profile.putMs) + transferNanos(written));
                puts.incrementAndGet();
                bytesPut.addAndGet(written);
            }
        };
    }

    public static final class Factory implements FileSystemFactory {
        @Override public String getScheme() { return "model"; }
        @Override public FileSystem create(URI uri) { return new ModelFileSystem(); }
    }
}
