package segue.kafka;

import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.X509Certificate;
import java.util.Base64;
import javax.net.ssl.TrustManager;
import javax.net.ssl.TrustManagerFactory;
import javax.net.ssl.X509TrustManager;
import org.apache.kafka.common.config.ConfigException;

/** The authorities that the JVM trusts. Aiven's plugin relies on them, so its settings do too. */
final class TrustStore {
  private TrustStore() {}

  static String asPem() {
    StringBuilder pem = new StringBuilder();
    try {
      TrustManagerFactory factory =
          TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
      factory.init((KeyStore) null);
      for (TrustManager manager : factory.getTrustManagers()) {
        for (X509Certificate issuer : ((X509TrustManager) manager).getAcceptedIssuers()) {
          pem.append("-----BEGIN CERTIFICATE-----\n")
              .append(Base64.getMimeEncoder().encodeToString(issuer.getEncoded()))
              .append("\n-----END CERTIFICATE-----\n");
        }
      }
    } catch (GeneralSecurityException e) {
      throw new ConfigException("cannot read the JVM's trust store: " + e.getMessage());
    }
    return pem.toString();
  }
}
