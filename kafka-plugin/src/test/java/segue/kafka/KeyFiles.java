package segue.kafka;

import java.nio.file.Files;
import java.nio.file.Path;
import java.security.Key;
import java.security.KeyPair;
import java.security.KeyPairGenerator;
import java.util.Base64;
import java.util.Map;

/** A new RSA key pair, and the plugin's settings that name its PEM files. */
record KeyFiles(String id, KeyPair pair, Map<String, String> settings) {
  static KeyFiles generate(String id) throws Exception {
    KeyPairGenerator generator = KeyPairGenerator.getInstance("RSA");
    generator.initialize(2048);
    KeyPair pair = generator.generateKeyPair();
    String name = "encryption.key.pairs." + id;
    return new KeyFiles(
        id,
        pair,
        Map.of(
            name + ".public.key.file", write("PUBLIC KEY", pair.getPublic()),
            name + ".private.key.file", write("PRIVATE KEY", pair.getPrivate())));
  }

  private static String write(String label, Key key) throws Exception {
    String body = Base64.getMimeEncoder().encodeToString(key.getEncoded());
    Path file = Files.createTempFile(Host.WORK, "key", ".pem");
    return Files.writeString(
            file, "-----BEGIN %s-----\n%s\n-----END %1$s-----".formatted(label, body))
        .toString();
  }
}
