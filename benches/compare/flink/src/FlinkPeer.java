import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.concurrent.TimeUnit;
import org.apache.flink.api.common.JobID;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.jobgraph.JobGraph;
import org.apache.flink.runtime.jobgraph.SavepointRestoreSettings;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.streaming.api.datastream.DataStreamUtils;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Runs one scenario of {@code tidelog bench} on Apache Flink and prints one line of JSON. */
public final class FlinkPeer {
    private static final Map<String, String> options = new LinkedHashMap<>();

    public static void main(String[] args) {
        String defaults = "backend=rocksdb changelog=tuned workload=value keys=1000000 rate=50000 storage=s3"
                + " interval_ms=200 materialize_s=10 warmup_s=5 seconds=30 memory_mib=512 restore=true recovery_s=0";
        for (String pair : (defaults + " " + String.join(" ", args)).trim().split(" ")) {
            options.put(pair.split("=")[0], pair.split("=")[1]);
        }
        try {
            System.out.println(run(Path.of(System.getProperty("java.io.tmpdir"))));
            Runtime.getRuntime().halt(0);
        } catch (Throwable failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static long number(String name) {
        return Long.parseLong(options.get(name));
    }

    private static Configuration configuration(Path scratch) {
        Map<String, String> c = new HashMap<>();
        c.put("parallelism.default", "1");
        c.put("pipeline.object-reuse", "true");
        c.put("restart-strategy.type", "none");
        for (String key : List.of("rest.bind-address", "rest.address", "jobmanager.bind-host", "jobmanager.rpc.address",
                "taskmanager.bind-host", "taskmanager.host")) c.put(key, "127.0.0.1");
        c.put("rest.bind-port", "0");
        c.put("web.checkpoints.history", "100000");
        c.put("taskmanager.memory.managed.size", number("memory_mib") + "m");
        c.put("state.backend.type", options.get("backend"));
        c.put("execution.checkpointing.incremental", "true");
        c.put("execution.checkpointing.interval", number("interval_ms") + "ms");
        c.put("execution.checkpointing.dir", "model://" + scratch.resolve("dfs/checkpoints"));
        c.put("execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION");
        if (!options.get("changelog").equals("off")) {
            c.put("state.changelog.enabled", "true");
            c.put("state.changelog.storage", "filesystem");
            c.put("state.changelog.dstl.dfs.base-path", "model://" + scratch.resolve("dfs/dstl"));
            if (number("materialize_s") == 0) c.put("state.changelog.periodic-materialize.enabled", "false");
            else c.put("state.changelog.periodic-materialize.interval", number("materialize_s") + "s");
        }
        if (options.get("changelog").equals("tuned")) {
            c.put("state.changelog.dstl.dfs.batch.persist-delay", "0ms");
            c.put("state.changelog.dstl.dfs.upload.timeout", "10s");
            c.put("execution.checkpointing.tolerable-failed-checkpoints", "100");
        }
        c.put("state.backend.rocksdb.checkpoint.transfer.thread.num", "16");
        options.forEach((key, value) -> { if (key.contains(".")) c.put(key, value); });
        return Configuration.fromMap(c);
    }

    /** Source and keyed operator are chained in one thread, so no shuffle is timed. */
    private static JobGraph job(Configuration configuration) {
        var kind = Workload.Kind.valueOf(options.get("workload").toUpperCase(Locale.ROOT));
        var env = new StreamExecutionEnvironment(configuration);
        var source = new PacedSource(number("keys"), kind == Workload.Kind.COUNT, number("rate"));
        var keys = env.fromSource(source, WatermarkStrategy.noWatermarks(), "keys", Types.LONG).uid("keys");
        DataStreamUtils.reinterpretAsKeyedStream(keys, key -> key, Types.LONG).process(new Workload(kind), Types.LONG).uid("state");
        return env.getStreamGraph().getJobGraph();
    }

    private static String run(Path scratch) throws Exception {
        ModelFileSystem.profile = ModelFileSystem.Profile.valueOf(options.get("storage").toUpperCase(Locale.ROOT));
        Probe.keyCount = number("keys");
        Configuration configuration = configuration(scratch);
        MiniCluster cluster = new MiniCluster(new MiniClusterConfiguration.Builder().setConfiguration(configuration).build());
        cluster.start();
        JobID id = cluster.submitJob(job(configuration)).get().getJobID();
        if (!Probe.loaded.await(600, TimeUnit.SECONDS)) throw new IllegalStateException("the keys were not loaded");
        TimeUnit.SECONDS.sleep(number("warmup_s"));

        long start = System.nanoTime(), events = Probe.events, cpu = cpuNanos();
        long puts = ModelFileSystem.puts.get(), bytes = ModelFileSystem.bytesPut.get();
        TimeUnit.SECONDS.sleep(number("seconds"));
        double seconds = (System.nanoTime() - start) / 1e9;
        Map<String, Object> result = new LinkedHashMap<>();
        result.put("events_per_s", Math.round((Probe.events - events) / seconds));
        result.put("cpu_cores", Math.round((cpuNanos() - cpu) / 1e7 / seconds) / 100.0);
        result.put("puts_per_s", Math.round((ModelFileSystem.puts.get() - puts) * 10 / seconds) / 10.0);
        result.put("bytes_put_per_event", Math.round((ModelFileSystem.bytesPut.get() - bytes) * 10.0 / (Probe.events - events)) / 10.0);

        var graph = cluster.getArchivedExecutionGraph(id).get();
        if (graph.getFailureInfo() != null) throw new IllegalStateException(graph.getFailureInfo().getExceptionAsString());
        List<Double> commit = new ArrayList<>(), reported = new ArrayList<>();
        for (var checkpoint : graph.getCheckpointStatsSnapshot().getHistory().getCheckpoints()) {
            Long barrier = Probe.barrierNanos.get(checkpoint.getCheckpointId()), done = Probe.commitNanos.get(checkpoint.getCheckpointId());
            if (barrier == null || done == null || barrier < start) continue;
            commit.add((done - barrier) / 1e6);
            reported.add((double) checkpoint.getEndToEndDuration());
        }
        result.put("checkpoints", commit.size());
        result.put("failed_checkpoints", graph.getCheckpointStatsSnapshot().getCounts().getNumberOfFailedCheckpoints());
        result.put("commit_ms_samples", List.copyOf(commit));
        percentiles(result, "commit_ms", commit);
        percentiles(result, "flink_reported_ms", reported);
        result.put("retained_mib", graph.getCheckpointStatsSnapshot().getHistory().getLatestCompletedCheckpoint().getStateSize() >> 20);
        result.put("peak_rss_mib", peakRssMib());

        if (Boolean.parseBoolean(options.get("restore"))) {
            cluster.cancelJob(id).get();
            cluster.requestJobResult(id).get();
            result.put("restore_ms", restoreMillis(cluster, configuration, scratch));
            if (number("recovery_s") > 0 && Probe.committedAfterRestore.await(120, TimeUnit.SECONDS)) {
                result.put("first_event_ms", (Probe.firstEventNanos - Probe.restoreStartNanos) / 1_000_000);
                result.put("first_commit_ms", (Probe.firstCommitNanos - Probe.restoreStartNanos) / 1_000_000);
                long endNanos = Probe.restoreStartNanos + TimeUnit.SECONDS.toNanos(number("recovery_s"));
                TimeUnit.NANOSECONDS.sleep(endNanos - System.nanoTime());
                result.put("recovery_events", Probe.events);
            }
        }

        StringJoiner json = new StringJoiner(", ", "{", "}");
        options.forEach((key, value) -> json.add("\"" + key + "\": \"" + value + "\""));
        result.forEach((key, value) -> json.add("\"" + key + "\": " + value));
        return json.toString();
    }

    /** From the new task's first step to its operator being open, in the warm JVM, with no local state. */
    private static long restoreMillis(MiniCluster cluster, Configuration configuration, Path scratch) throws Exception {
        Path latest;
        try (var files = Files.walk(scratch.resolve("dfs/checkpoints"))) {
            latest = files.filter(file -> file.endsWith("_metadata"))
                    .max(Comparator.comparingLong(file -> Long.parseLong(file.getParent().getFileName().toString().substring(4))))
                    .orElseThrow();
        } catch (java.io.UncheckedIOException deletedMeanwhile) {
            return restoreMillis(cluster, configuration, scratch);
        }
        JobGraph job = job(configuration);
        job.setSavepointRestoreSettings(SavepointRestoreSettings.forPath("model://" + latest, false,
                org.apache.flink.core.execution.RecoveryClaimMode.CLAIM));
        Probe.events = 0;
        Probe.restoring = true;
        cluster.submitJob(job).get();
        if (!Probe.restored.await(300, TimeUnit.SECONDS)) throw new IllegalStateException("the job was not restored");
        return (Probe.restoreEndNanos - Probe.restoreStartNanos) / 1_000_000;
    }

    private static void percentiles(Map<String, Object> result, String name, List<Double> samples) {
        Collections.sort(samples);
        for (int p : samples.isEmpty() ? new int[0] : new int[] {50, 90, 99, 100}) {
            double sample = samples.get((int) Math.ceil(p / 100.0 * samples.size()) - 1);
            result.put(name + (p == 100 ? "_max" : "_p" + p), Math.round(sample * 10) / 10.0);
        }
    }

    private static long cpuNanos() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }

    private static long peakRssMib() throws Exception {
        return Files.readAllLines(Path.of("/proc/self/status")).stream().filter(line -> line.startsWith("VmHWM"))
                .mapToLong(line -> Long.parseLong(line.replaceAll("\\D", "")) >> 10).sum();
    }
}
