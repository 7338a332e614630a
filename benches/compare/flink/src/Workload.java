import java.nio.ByteBuffer;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.*;
import org.apache.flink.api.common.typeutils.base.LongSerializer;
import org.apache.flink.api.common.typeutils.base.array.BytePrimitiveArraySerializer;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.util.Collector;

/** The three workloads of {@code tidelog bench}. */
final class Workload extends KeyedProcessFunction<Long, Long, Long> implements CheckpointedFunction, CheckpointListener {
    enum Kind { VALUE, COUNT, WINDOW }

    private final Kind kind;
    private transient ValueState<byte[]> value;
    private transient ValueState<Long> count;
    private transient ListState<byte[]> window;
    private long event;

    Workload(Kind kind) {
        this.kind = kind;
    }

    private void readObject(java.io.ObjectInputStream in) throws Exception {
        in.defaultReadObject();
        if (Probe.restoring && Probe.restoreStartNanos == 0) Probe.restoreStartNanos = System.nanoTime();
    }

    @Override
    public void open(OpenContext context) {
        var runtime = getRuntimeContext();
        switch (kind) {
            case VALUE -> value = runtime.getState(new ValueStateDescriptor<>("value", BytePrimitiveArraySerializer.INSTANCE));
            case COUNT -> count = runtime.getState(new ValueStateDescriptor<>("count", LongSerializer.INSTANCE));
            case WINDOW -> window = runtime.getListState(new ListStateDescriptor<>("window", BytePrimitiveArraySerializer.INSTANCE));
        }
        if (Probe.restoring) {
            Probe.restoreEndNanos = System.nanoTime();
            Probe.restored.countDown();
        }
    }

    /** 100 bytes: a counter, 48 random bytes, zeros. */
    private byte[] payload(long counter) {
        ByteBuffer bytes = ByteBuffer.allocate(100).putLong(counter);
        for (int word = 0; word < 6; word++) bytes.putLong(PacedSource.mix(~(event * 8 + word)));
        return bytes.array();
    }

    @Override
    public void processElement(Long key, Context context, Collector<Long> out) throws Exception {
        event++;
        switch (kind) {
            case VALUE -> {
                // As in tidelog bench, the first write of a key does not read it.
                byte[] old = event <= Probe.keyCount && !Probe.restoring ? null : value.value();
                value.update(payload(old == null ? 1 : ByteBuffer.wrap(old).getLong() + 1));
            }
            case COUNT -> {
                Long old = count.value();
                count.update(old == null ? 1 : old + 1);
            }
            case WINDOW -> {
                window.add(payload(event));
                if (event % 4 == 0) {
                    long sum = 0;
                    for (byte[] element : window.get()) sum += ByteBuffer.wrap(element).getLong();
                    window.clear();
                    out.collect(sum);
                }
            }
        }
        if (event == 1 && Probe.restoring) Probe.firstEventNanos = System.nanoTime();
    }

    @Override public void initializeState(FunctionInitializationContext context) {}
    @Override public void snapshotState(FunctionSnapshotContext context) { Probe.barrierNanos.put(context.getCheckpointId(), System.nanoTime()); }

    @Override
    public void notifyCheckpointComplete(long id) {
        Probe.commitNanos.put(id, System.nanoTime());
        if (Probe.restoring && Probe.firstCommitNanos == 0) {
            Probe.firstCommitNanos = System.nanoTime();
            Probe.committedAfterRestore.countDown();
        }
    }
}
